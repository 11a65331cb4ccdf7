"""The whole job without weakshot: a DataLoader, transformers, scikit-learn and cleanlab.

Run as a module with a task, a backbone and a file, to which it writes its verdicts and accuracy.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from weakshot.benchmarks.harness.probes import Labelled, find_with_cleanlab
from weakshot.benchmarks.speed.peers.embedding import Model, Preprocess, data_loader, embed_all

PENALTY = 3
"""The middle of the values that `bench quality` tunes over. Tuning would cost the peer time."""


def main(task: Path, backbone: str, out: Path) -> None:
    """Embed web/ and test/, drop what cleanlab flags, and train a probe on the rest."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    files = {role: sorted((task / role).glob("*/*")) for role in ("web", "test")}
    loader = data_loader([*files["web"], *files["test"]], Preprocess(backbone), device)
    features, count = embed_all(Model(backbone, device), loader), len(files["web"])
    features = normalize(features - features[:count].mean(0))
    web, test = (
        Labelled(rows, np.array([file.parent.name for file in files[role]]))
        for role, rows in zip(files, np.split(features, [count]), strict=True)
    )
    score, flagged = find_with_cleanlab(web, PENALTY, 0)
    probe = LogisticRegression(C=PENALTY, max_iter=300).fit(*web.only(~flagged))
    sources = [file.relative_to(task / "web").as_posix() for file in files["web"]]
    np.savez(out, source=sources, score=score, flagged=flagged, top1=100 * probe.score(*test))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
