import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import nibble
from nibble.cli import app
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.placement.dry_run import plan_only
from nibble.trainer.placement.engine_choice import Software, choose_engine, placement_clashes

LONG = {"sampling": {"max_new_tokens": 32_768}}


def plan(parameters, gpus, gpu="a100", **more):
    return plan_only({"gpus": gpus} | more, parameters=parameters, gpu=gpu)


def refusal(*arguments, **more):
    with pytest.raises(nibble.ConfigError) as caught:
        plan(*arguments, **more)
    return str(caught.value)


@pytest.mark.parametrize("parameters", [134.5e6, 494e6, 1.544e9, 7.616e9, 32.76e9, 70.55e9, 405.9e9])
def test_the_shapes_of_known_models_give_their_published_sizes(parameters):
    assert Shape.typical(parameters).parameters == pytest.approx(parameters, rel=0.002)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_small_model_with_long_answers_on_three_gpus(algorithm):
    found = plan(1.5e9, 3, algorithm=algorithm, **LONG)
    assert (found.engine, found.transfer, found.tensor_parallel) == ("vllm", "nccl", 1)
    assert found.engines + found.learners == 3
    assert algorithm == "ppo" or found.engines == 2
    assert found.kv_bytes > 60e9


def test_7b_on_eight_gpus_shards_the_learner():
    found = plan(7e9, 8)
    assert (found.tensor_parallel, found.engines + found.learners, found.shards) == (1, 8, found.learners)
    assert found.learners >= 2  # 16 bytes a parameter are 112 GB


def test_70b_on_512_gpus_has_tensor_parallel_engines_and_whole_nodes():
    found = plan(70e9, 512, batch={"prompts": 512}, sampling={"max_new_tokens": 8192})
    assert (found.tensor_parallel, found.learners % 8, found.learners + 4 * found.engines) == (4, 0, 512)
    assert 16 <= found.shards < found.learners  # 1,120 GB of state
    assert not found.warnings
    assert "too few to keep 8,000 GPUs busy" in plan(70e9, 8000).warnings[0]


def test_70b_on_one_gpu_is_refused_with_fixes_that_work():
    message = refusal(70e9, 1)
    with_lora, alone = (int(part.split()[0].rstrip(",")) for part in message.split("gpus=")[1:])
    assert "does not fit 1 GPU of 85.0 GB" in message
    assert plan(70e9, with_lora, lora={"rank": 16}).gpus < plan(70e9, alone).gpus
    assert "does not fit" in refusal(70e9, with_lora - 1, lora={"rank": 16})


def test_one_gpu_is_shared_and_lora_is_the_first_fix():
    assert (plan(1.5e9, 1).transfer, plan(1.5e9, 1).engines, plan(1.5e9, 1).learners) == ("ipc", 1, 1)
    assert "use lora.rank=16, or gpus=" in refusal(7e9, 1)
    assert plan(7e9, 1, lora={"rank": 16}).transfer == "adapters"


def test_what_the_user_sets_stands_or_is_named():
    found = plan(7e9, 8, placement={"learners": 4, "tensor_parallel": 2}, cache={"gigabytes": 10})
    assert (found.learners, found.engines, found.kv_bytes) == (4, 2, 5e9)
    assert "placement.learners: no layout" in refusal(7e9, 8, placement={"learners": 8})
    assert "batch.micro_tokens: no layout" in refusal(7e9, 4, batch={"micro_tokens": 200_000})


@given(
    st.sampled_from([5e8, 1.5e9, 7e9, 32e9, 70e9]),
    st.integers(2, 300),
    st.sampled_from([256, 4096, 32768]),
    st.sampled_from(["a100", "l4", "h200"]),
)
@settings(derandomize=True, max_examples=12, deadline=None)
def test_a_plan_uses_every_gpu_and_fits_each(parameters, gpus, answer, gpu):
    try:
        found = plan(parameters, gpus, gpu, sampling={"max_new_tokens": answer})
    except nibble.ConfigError as error:
        assert "does not fit" in str(error)  # noqa: PT017
    else:
        assert found.learners + found.engines * found.tensor_parallel == gpus
        assert found.peak_bytes < found.capacity
        assert found.learners % found.shards == 0


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"placement": {"servers": ["http://a"]}, "sampling": {"top_p": 0.9}}, "sampling.top_p"),
        ({"placement": {"engine": "torch", "vllm_args": ["-q"]}}, "placement.vllm_args"),
        ({"placement": {"engine": "torch", "tensor_parallel": 2}}, "placement.tensor_parallel"),
        ({"placement": {"engine": "torch", "transfer": "direct"}}, "placement.transfer"),
        ({"placement": {"servers": ["http://a"], "engines": 2}}, "placement.engines"),
        ({"lora": {"rank": 4}, "cache": {"keep_on_update": False}}, "cache.keep_on_update"),
    ],
)
def test_a_placement_setting_that_would_be_ignored_is_a_clash(given, field):
    assert [name for name, _ in placement_clashes(Settings(gpus=4, **given), Software(True, True))] == [field]


def test_gpus_without_vllm_use_the_torch_engine_and_say_so():
    engine, warning = choose_engine(Settings(gpus=4), Software())
    assert (engine, 'pip install "nibble-rl[vllm]"' in warning) == ("torch", True)


def test_the_command_plans_for_this_machine_and_for_another(tiny):
    here = CliRunner().invoke(app, ["plan", f"model={tiny}", "gpus=0"])
    assert (here.exit_code, "through shared memory" in here.output) == (0, True)
    there = CliRunner().invoke(app, ["plan", "--parameters", "7b", "--gpu", "H100", "gpus=8", "--json"])
    assert json.loads(there.output)["gpus"] == 8
    for words, message in [(["--parameters", "7"], "135m or 70b"), (["--parameters", "7b", "--gpu", "x"], "a100")]:
        wrong = CliRunner().invoke(app, ["plan", *words])
        assert (wrong.exit_code, message in wrong.output) == (2, True)
