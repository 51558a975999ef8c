"""The documented commands, run on tiny models."""

import doctest
import importlib
import json
import re
import shlex
import shutil
import subprocess

import open_clip
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, TEXTS, call, read_rows, write_images, write_rows
from test_benchmarks import DOWNLOADS
from test_benchmarks_judged import write_llava_bench, write_mmhal
from test_eval import amber, write_pope  # noqa: F401

import dadpo
import score
from extras import accuracy, demo
from extras.speed import __main__ as speed

STAND_INS = {
    "llava-hf/llava-1.5-7b-hf": "llava15",
    "llava-hf/llava-1.5-13b-hf": "llava_next",  # any other weights than the scorer's
    "llava-hf/llava-onevision-qwen2-7b-ov-hf": "onevision",
    "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2_5_vl",
}


def documented_commands(page):
    """What the shell makes of a page's code blocks: [module, arguments...] for each python and torchrun."""
    script = "\n".join(re.findall(r"```(?:ba)?sh\n(.*?)```", page.read_text(), re.DOTALL))
    record = 'set -eu; python() { printf "%q " "$@"; echo; }; torchrun() { shift 2; python "$@"; }\n'
    record += "make() { :; }; source() { :; }; pip() { :; }\n"  # set-up, which the tests' own environment has had
    lines = subprocess.run(["bash", "-c", record + script], capture_output=True, text=True, check=True).stdout
    return [shlex.split(re.sub(r"^-m |\.py\b", "", line)) for line in lines.splitlines()]


def write_downloads(folder, pairs):
    for images in "data/images/coco/train2017", "data/mdpo/images", "bench/val2014", "bench/amber/image":
        (folder / images).mkdir(parents=True)
        write_images(folder / images)
    texts = [(f"{i % 5}.png", *row) for i, row in enumerate(TEXTS * 2) if isinstance(row[0], str)]
    layouts = {"bpo": [], "mdpo": [], "llava_7b_v1_preference": []}
    for image, prompt, chosen, rejected in texts:
        completions = [{"response": chosen, "score": 1}, {"response": rejected, "score": 0}]
        layouts["bpo"].append({"image": f"coco/train2017/{image}", "prompt": prompt, "completions": completions})
        templated = f"{score.LLAVA_SYSTEM} USER: <image>\n{prompt} ASSISTANT:"
        responses = {"chosen": chosen, "rejected": rejected}
        layouts["mdpo"].append({"img_path": f"images/{image}", "prompt": templated} | responses)
        turns = [{"from": "human", "value": f"<image>\n{prompt}"}, {"from": "gpt", "value": "-"}]
        outputs = {"output_1": {"value": chosen}, "output_2": {"value": rejected}, "preference": 1}
        layouts["llava_7b_v1_preference"].append({"image": image, "conversations": turns} | outputs)
    for name, rows in layouts.items():
        (folder / f"data/{name}.json").write_text(json.dumps(rows))
    write_pope(folder / "bench/pope")
    for name in "objhal", "gqa", "seed", "mme":
        DOWNLOADS[name][0](folder / "bench" / name, pairs)
    write_mmhal(folder / "bench/mmhal", pairs)
    write_llava_bench(folder / "bench/llava-bench", pairs)


def test_every_command_for_the_papers_tables(amber, models, clip, pairs, tmp_path, monkeypatch):  # noqa: F811
    shutil.copytree(amber, tmp_path / "bench/amber")
    write_downloads(tmp_path, pairs)
    for name, family in STAND_INS.items():
        shutil.copytree(models(family), tmp_path / name)
    load_clip = score.load_clip

    def tiny_clip(name, pretrained, device):
        assert (name, pretrained) in open_clip.list_pretrained()
        return load_clip(clip, pretrained, device)

    monkeypatch.setattr(score, "load_clip", tiny_clip)
    monkeypatch.chdir(tmp_path)
    for module, *words in documented_commands(ROOT / "docs/paper.md"):
        answers = module in ("eval", "extras.benchmarks")
        words = ["5" if word == "50000" else word for word in words] + ["--max-new-tokens", "2"] * answers
        importlib.import_module(module + ".__main__" * (module == "extras.benchmarks")).main(words)
        if dist.is_initialized():
            dist.destroy_process_group()
    runs = [run.name for run in (tmp_path / "runs").iterdir()]
    assert len(runs) == 41
    assert all(len(list((tmp_path / "results" / run).glob("*/metrics.json"))) == 8 for run in runs)
    live = {run for run in runs if read_rows(tmp_path / "runs" / run / "log.jsonl")[0]["live_reference"] > 0}
    assert live == {"vitl-ov", "eva-ov"} | {f"{m}-{arm}" for m in ("13b", "ov", "qwen") for arm in ("dpo", "dadpo")}


def test_the_worked_example():
    failed, tried = doctest.testfile(str(ROOT / "docs/method.md"), module_relative=False, encoding="utf-8")
    assert not failed and tried > 5


@pytest.mark.parametrize("page", ["README.md", "docs/method.md"])
def test_the_snippets_compute_the_loss(page, scored, monkeypatch):
    monkeypatch.chdir(scored.parent)
    gaps = torch.tensor([[row["clip_gap"], row["mllm_gap"]] for row in read_rows(scored)]).T
    logp, ref_logp, index = torch.tensor([[-3.0, -9.0], [-8.0, -2.0]]), torch.full((2, 2), -5.0), [4, 1]
    names = {"json": json, "torch": torch, "F": torch.nn.functional, "dadpo": dadpo, "beta": 0.2, "gaps": gaps}
    names |= {"logp": logp, "ref_logp": ref_logp, "index": index, "batch": index}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)), names)
    expected = dadpo.dadpo_loss(logp, ref_logp, dadpo.difficulty_weights(gaps)[index], 0.2)
    assert names["loss"].mean().item() == pytest.approx(expected.mean().item())


def test_every_link_and_function_in_the_docs_exists():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        text = page.read_text("utf-8")
        for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
        for module, name in re.findall(r"`(dadpo|score|train|eval)\.(?!py\b)(\w+)`", text):
            assert hasattr(importlib.import_module(module), name), (page, name)


def test_accuracy_by_column(tmp_path, capsys):
    gaps = {"a/1.jpg": (0.1, -1), "a/2.jpg": (0.0, 2), "b/3.jpg": (0.2, -3)}
    rows = [{"image": image, "clip_gap": c, "mllm_gap": m} for image, (c, m) in gaps.items()]
    call(accuracy.main, data=write_rows(tmp_path / "scored.jsonl", rows), by="image")
    table = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]]
    assert table == ["a 2 0.5000 0.5000", "b 1 1.0000 0.0000", "overall 3 0.6667 0.3333"]


def test_the_demo_drives_the_real_scripts(models, clip, tmp_path, capfd):
    call(demo.main, out=tmp_path, model=models("smolvlm"), clip=clip, train_scenes=3, test_scenes=2)
    assert re.search(r"before +[\d.]+%.*\nafter +[\d.]+%", capfd.readouterr().out)
    (folder,) = tmp_path.iterdir()
    trained = {row["image"] for row in read_rows(folder / "scored.jsonl")}
    assert not trained & {row["image"] for row in read_rows(folder / "after/counts.jsonl")}


def test_the_speed_benchmark_finds_that_both_sides_compute_the_same(tmp_path):
    small = {"shape": "tiny", "micro_batch_sizes": 2, "batch_size": 2, "steps": 1, "rounds": 1, "dtype": "float32"}
    call(speed.main, "train", "score-shared", "answer", out=tmp_path / "speed.json", **small)
    written = json.loads((tmp_path / "speed.json").read_text())
    assert written["speedup"] == written["theirs"]["seconds"] / written["ours"][0]["seconds"]
    assert [row["difference"] < 1e-5 for row in written["rows"].values()] == [True] * 3
