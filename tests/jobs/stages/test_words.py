"""Class names and captions in whole runs. The tiny text model is random, so it knows no name."""

import pyarrow.parquet as pq
import pytest
import torch
import yaml

import weakshot
from weakshot.core.models.text_tower import TextTower


@pytest.fixture
def run(birds):
    def run(**flags):
        settings = {"report.baselines": False, "report.estimate": False} | flags.pop("settings", {})
        given = {"web": "birds/web", "out": "run", "epochs": 1, "workers": 1} | flags
        return weakshot.run(**given, settings=settings, quiet=True)

    return run


def test_text_embeddings_equal_those_of_the_whole_model(siglip_folder):
    import transformers

    model = transformers.SiglipModel.from_pretrained(siglip_folder)
    vectors, scale = TextTower.fetched(siglip_folder.joinpath).embed(["Cab"], bfloat16=False)
    ids = torch.tensor([[3, 1, 2] + [0] * 13])
    wanted = model(input_ids=ids, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds
    torch.testing.assert_close((vectors, scale), (wanted, model.logit_scale.exp().item()))


def test_names_that_fail_their_test_are_not_used_and_the_run_says_so(run, siglip_folder, tmp_path):
    (tmp_path / "classes.csv").write_text("class,description\nKIND0,A robin; not toys\nowl,\n")
    result = run(clean="birds/clean", classes=tmp_path / "classes.csv")
    names, notes = result.metrics["names"], " ".join(result.metrics["notes"])
    assert (names["used"], len(names["unused"]), names["images"]) == (0, 4, 96)
    assert "do not pick out their images" in notes
    assert "--classes describes 'owl'" in notes
    assert yaml.safe_load((result.out / "config.yaml").read_text())["text_model"] == str(
        siglip_folder
    )


def test_a_large_set_is_sampled_and_every_image_is_still_judged(run, write_classes, tmp_path):
    web = write_classes(tmp_path / "large", range(3), 45, wrong=5)
    metrics = run(web=web, settings={"names.images": 100}).metrics
    assert (
        metrics["stages"]["embed web (text model)"]["images"] == metrics["names"]["images"] == 100
    )
    assert metrics["stages"]["match names"]["images"] == 135


def test_a_chosen_backbone_brings_no_text_model_but_its_own(
    run, timm_folder, siglip_folder, tmp_path
):
    assert run(backbone=timm_folder[0]).metrics["names"] == {"used": 0}
    stages = run(backbone=siglip_folder).metrics["stages"]
    assert ("match names" in stages, "embed web (text model)" in stages) == (True, False)
    (tmp_path / "classes.txt").write_text("kind0, robin\n")
    with pytest.raises(weakshot.UsageError, match="add --text-model"):
        run(backbone=timm_folder[0], classes=tmp_path / "classes.txt")


def test_a_missing_text_model_stops_the_run_at_once_and_says_what_to_fetch(run, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(weakshot.UsageError, match=r"has no config.json.*hf download.*model none"):
        run(text_model=tmp_path / "empty")
    assert not (tmp_path / "work" / "run").exists()


@pytest.mark.parametrize("kind", ["table", "shards"])
def test_captions_reach_their_images(run, task, write_tar, tmp_path, kind):
    files = sorted(task.glob("web/*/*"))
    captions = {str(n): f"{file.stem}, a photo" for n, file in enumerate(files)}
    if kind == "table":
        rows = [
            f'{f},{f.parent.name},"{c}"\n' for f, c in zip(files, captions.values(), strict=True)
        ]
        (web := tmp_path / "web.csv").write_text("path,label,Caption\n" + "".join(rows))
    else:
        members = {}
        for (key, caption), file in zip(captions.items(), files, strict=True):
            members |= {
                f"{key}.jpg": file.read_bytes(),
                f"{key}.cls": file.parent.name,
                f"{key}.txt": caption,
            }
        web = write_tar(tmp_path / "shards" / "0.tar", members)
    out = run(web=web, text_model="none").out
    (stored,) = out.glob("store/captions/*/captions.parquet")
    found = pq.read_table(stored).join(pq.read_table(out / "scores.parquet"), "id").to_pylist()
    by_source = {str(file): caption for file, caption in zip(files, captions.values(), strict=True)}
    by_source |= {f"0.tar/{key}": caption for key, caption in captions.items()}
    assert [row["caption"] for row in found] == [by_source[row["source"]] for row in found]
    assert len(found) == len(files)
    if kind == "table":
        web.write_text(web.read_text().replace("a photo", "a toy"))
        assert not run(web=web, text_model="none").metrics["stages"]["read captions"]["reused"]


def test_a_pretrained_transformer_is_fine_tuned_gently_from_a_trained_head(run, siglip_folder):
    flags = {"backbone": siglip_folder, "text_model": "none", "test": "birds/test"}
    frozen, tuned = run(**flags, epochs=None), run(**flags, out="tuned", finetune=True)
    config = yaml.safe_load((tuned.out / "config.yaml").read_text())
    assert (config["train"]["backbone_lr"], config["simnet"]["backbone_lr"]) == (1e-5, 1e-6)
    assert tuned.metrics["top1"] >= frozen.metrics["top1"] > 90
