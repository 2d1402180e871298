name: Publish the site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read
  pages: write
  id-token: write

concurrency:
  group: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: quarto-dev/quarto-actions/setup@v2
      - run: pip install --editable '.[dev]'
      - run: python .ci/set_repository.py "$GITHUB_REPOSITORY"
      - run: nbdev-docs
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _docs
      - id: deploy
        uses: actions/deploy-pages@v5
