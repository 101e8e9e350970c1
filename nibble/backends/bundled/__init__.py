"""The bundled trainer: asynchronous GRPO, with generation, grading and learning overlapped."""
