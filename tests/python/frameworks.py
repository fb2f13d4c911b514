"""The recipes of docs/pytorch-frameworks.md and Optimizer under them and on distilgpt2.

For `make test-frameworks`.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import frameworks_gpt as gpt
import pytest
import torch
import transformers
from cli_support import GRADKV, cli
from conftest import ROOT, Job, free_port
from manual import FENCE, page
from torch.testing import assert_close

PATIENCE_S = 600
SECTIONS = dict(part.split("\n", 1) for part in page("pytorch-frameworks.md").split("\n## ")[1:])
RECIPES = [name for name in SECTIONS if "```python" in SECTIONS[name]]


def run(command, folder, restarts=False, **variables):
    """Returns what it prints. No process of it is left, though Lightning's may outlive rank 0."""
    port = str(free_port())
    env = {
        **os.environ,
        # torchrun belongs to the environment beneath this one.
        "PATH": f"{sys.prefix}/bin:{sys.base_prefix}/bin:{os.environ['PATH']}",
        "PYTHON_EXEC": sys.executable,
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **variables,
    }
    with subprocess.Popen(
        command.replace("29500", port),
        shell=True,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        try:
            output = process.communicate(timeout=PATIENCE_S)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, output
    assert restarts or "Traceback" not in output, output
    return output


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """follow(recipe, ...) runs it once, and returns the steps of each rank."""

    @functools.cache
    def steps(recipe, backend, servers="", compress=False, optimizer=None):
        script, command, addition = (text for _, text in FENCE.findall(SECTIONS[recipe])[:3])
        if compress:
            place = re.search(r"put this before\s`(.*?)`", SECTIONS[recipe])[1]
            line = re.search(rf"^( *){re.escape(place)}", script, re.MULTILINE)
            script = script.replace(line[0], textwrap.indent(addition, line[1]) + line[0])
        if optimizer:
            script = script.replace("torch.optim.AdamW(model.parameters())", "task.adamw(model)")
            script = script.replace(
                "task.new_model(), args,",
                "model := task.new_model(), args, optimizers=(task.adamw(model), None),",
            )
        folder = tmp_path_factory.mktemp("recipe")
        (folder / "train.py").write_text(script.replace('"gradkv"', f'"{backend}"'))
        shutil.copy(Path(__file__).with_name("frameworks_task.py"), folder / "task.py")
        variables = {"GRADKV_SERVERS": servers, "TASK_OPTIMIZER": optimizer or "torch"}
        output = run(command, folder, HF_HUB_OFFLINE="1", **variables)
        assert ("gradients travel twice" in output) == (optimizer == "gradkv"), output
        return [torch.load(folder / f"steps-{rank}.pt") for rank in range(2)]

    return steps


def weights(ranks):
    """By step."""
    return torch.cat([torch.stack([step["weights"] for step in steps]) for steps in ranks], dim=1)


def sent_in_a_step(ranks):
    return sum(steps[3]["sent"] - steps[2]["sent"] for steps in ranks)


@pytest.mark.parametrize("mode", ["allreduce", "hybrid"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_as_on_gloo(follow, daemon, recipe, mode):
    servers = [daemon().address] if mode == "hybrid" else []
    ours, gloo = follow(recipe, "gradkv", *servers), follow(recipe, "gloo")
    assert {step["group"] for steps in gloo for step in steps} == {("gloo", None, 1)}
    assert {step["group"] for steps in ours for step in steps} == {("gradkv", mode, 1)}
    assert sent_in_a_step(ours) > weights(ours)[0].nbytes / 2
    assert not weights(ours)[0].equal(weights(ours)[-1])
    assert_close(weights(ours), weights(gloo), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_compresses(follow, recipe):
    ours, plain = follow(recipe, "gradkv", compress=True), follow(recipe, "gradkv")
    lossy, exact = weights(ours), weights(plain)
    assert 0 < (lossy[-1] - exact[-1]).norm() < 0.2 * (exact[-1] - exact[0]).norm()
    # FSDP2 also gathers its parameters, which stay exact.
    assert sent_in_a_step(ours) < (0.85 if recipe == "FSDP2" else 0.4) * sent_in_a_step(plain)


def test_the_example_fine_tunes_distilgpt2(tmp_path):
    goods, places = ["salt", "rope", "pears", "slate", "wool"], ["mill", "quay", "abbey", "forge"]
    log = (
        f"On day {day} the barge took {goods[day % 5]} to the {places[day % 4]}, and lay there.\n"
        for day in range(1, 41)
    )
    (tmp_path / "log.txt").write_text("".join(log))
    shutil.copy(ROOT / "client" / "examples" / "finetune.py", tmp_path)
    flags = "--steps 4 --batch 2 --length 32 --codec int8"
    output = run(f"torchrun --nproc-per-node 2 finetune.py log.txt {flags}", tmp_path)
    before, after = map(float, re.search(r"went from (\S+) to (\S+);", output).groups())
    assert after < before - 0.3
    assert (tmp_path / "finetuned" / "model.safetensors").exists()


def test_the_examples_generators_follow_its_trainer(daemon, tmp_path):
    (tmp_path / "log.txt").write_text(f"{gpt.PROMPT} abbey. " * 20)
    job, python = Job([daemon()]), f"{sys.executable} {ROOT}/client/examples"
    generate = f"{python}/policy_generate.py '{gpt.PROMPT}' --tokens 3"
    train = f"{python}/policy_train.py log.txt --steps 8 --batch 2 --length 20 --lr 2e-4"
    command = f"{generate} >one & one=$!; {generate} >two & {train} && wait $one && wait $!"
    output = run(command, tmp_path, **job.environment())
    first_mb, *later_mb = map(float, re.findall(r"in (\S+) MB", output))
    assert first_mb < 1.02 * 163.8  # of bf16, with the tied embedding once
    assert len(later_mb) == 7
    assert max(later_mb) < first_mb / 2  # even at this rate

    # The untrained model does not know of the abbey.
    for name in "one", "two":
        last_line = (tmp_path / name).read_text().splitlines()[-1]
        assert last_line.startswith(f"step 8: '{gpt.PROMPT} abbey")


def test_distilgpt2_follows_ddp_is_resumed_and_exports(daemon, tmp_path):
    def norms(output):
        return [json.loads(line) for line in re.findall(r'\{"step".*\}', output)]

    script, job = gpt.__file__, Job([daemon(data_dir=tmp_path / "data")])
    expected = norms(run(f"torchrun --nproc-per-node 2 {script} ddp", tmp_path))
    launch = f"{GRADKV} run -n 2 --servers {job.options['servers']} --job {job.name}"
    command = f"{launch} --max-restarts 1 -- {sys.executable} {script} gradkv 3"
    got = norms(run(command, tmp_path, restarts=True))
    assert got[-2]["step"] == gpt.CHECKPOINT_AT + 1
    assert [one["step"] for one in got].count(1) == 1 < len(got) - gpt.STEPS + 1
    for one in got:
        assert one["norm"] == pytest.approx(expected[one["step"] - 1]["norm"], rel=1e-3)
        assert one["norm"] > gpt.MAX_NORM

    transformers.AutoConfig.from_pretrained(gpt.NAME).save_pretrained(folder := tmp_path / "model")
    cli("export", folder / "model.safetensors", job=job)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, problems = load(folder, output_loading_info=True)
    assert not any(problems.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    start, ddp = load(gpt.NAME), torch.load(tmp_path / "ddp.pt")
    moved = max((ddp[name] - tensor).abs().max() for name, tensor in start.state_dict().items())
    error = max((ddp[name] - tensor).abs().max() for name, tensor in model.state_dict().items())
    print(f"the weights moved by up to {moved:.3g}, and differ from DDP's by up to {error:.3g}")
    assert error < moved / 100

    def continuation(model):
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0])

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt.NAME)
    prompt = tokenizer(gpt.PROMPT, return_tensors="pt")
    untrained = continuation(start)
    start.load_state_dict(ddp)
    assert continuation(model) == continuation(start) != untrained


def test_from_pretrained_loads_the_folder_that_follow_keeps(daemon, tmp_path):
    def check(expected):
        cli("follow", "policy", tmp_path / "out", "--once", job=job)
        model, problems = load(tmp_path / "out", output_loading_info=True)
        assert not any(problems.values())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
        assert loaded(gpt.PROMPT).input_ids == tokenizer(gpt.PROMPT).input_ids

    job, load = Job([daemon()]), transformers.AutoModelForCausalLM.from_pretrained
    trained = load(gpt.NAME, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt.NAME)
    trained.save_pretrained(tmp_path / "saved", max_shard_size="50MB")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors.index.json").exists()
    cli("publish", "policy", tmp_path / "saved", job=job)
    check(trained)

    with torch.no_grad():
        trained.lm_head.weight[::7] += 1
    with job.observe() as kv:
        kv.publish("policy", trained.state_dict())
    check(trained)


@pytest.mark.parametrize("recipe", ["Hugging Face Trainer", "Accelerate", "Lightning"])
def test_a_framework_that_adds_ddp_trains_with_the_optimizer(follow, daemon, recipe):
    ours = follow(recipe, "gloo", daemon().address, optimizer="gradkv")
    plain = follow(recipe, "gloo", optimizer="torch")
    assert not weights(ours)[0].equal(weights(ours)[-1])
    assert_close(weights(ours), weights(plain), rtol=1e-4, atol=1e-6)
