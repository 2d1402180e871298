"""Point Colab badges and set-up cells at a GitHub repository: python .ci/set_repository.py OWNER/NAME [DIRECTORY]"""

import re
import sys
from pathlib import Path

COLAB_URL = "https://colab.research.google.com/github/"
NOTEBOOKS_DIRECTORY = Path(__file__).parent.parent / "nbs"


def set_repository_urls(notebook_json: str, relative_path: str, repository: str) -> str:
    """Return the text of the notebook at nbs/`relative_path`, with its URLs pointing at `repository`."""
    repository_url = f"https://github.com/{repository}"
    badge_target = f"({COLAB_URL}{repository}/blob/main/nbs/{relative_path})"
    notebook_json = re.sub(rf"\({re.escape(COLAB_URL)}[^)]*\)", badge_target, notebook_json)
    notebook_json = re.sub(r'(?<= SOURCE = \\")[^\\]*', f"git+{repository_url}", notebook_json)
    return re.sub(r'(?<="REPOSITORY = \\")[^\\]*', repository_url, notebook_json)


def main(repository: str = "", directory: str | Path = NOTEBOOKS_DIRECTORY) -> None:
    """Rewrite every notebook under `directory`, at any depth."""
    if not re.fullmatch(r"[\w-]+/[\w.-]+", repository):
        sys.exit(__doc__)
    for path in Path(directory).rglob("*.ipynb"):
        relative_path = path.relative_to(directory).as_posix()
        notebook_json = set_repository_urls(path.read_text(encoding="utf-8"), relative_path, repository)
        path.write_text(notebook_json, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
