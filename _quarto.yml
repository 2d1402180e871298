project:
  type: website
  output-dir: _docs
  # nbs/src teaches nothing, so it is left out. The API reference documents it.
  render:
    - "*.qmd"
    - "*.ipynb"
    - "!src/"

filters: [badges.lua, alt_text.lua, scripts.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    tbl-colwidths: false
    code-overflow: wrap
    html-math-method: mathml
    grid:
      sidebar-width: 230px
      body-width: 1100px
      margin-width: 230px

website:
  title: btseg
  page-navigation: true
  navbar:
    background: primary
    search: true
  page-footer: For teaching and research. Not for diagnosis.
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - text: Overview
        href: index.qmd
      - section: Course
        contents:
          - 01_data.ipynb
          - 02_preprocessing.ipynb
          - 03_model.ipynb
          - 04_losses.ipynb
          - 05_augmentation.ipynb
          - 06_training.ipynb
          - 07_evaluation.ipynb
      - section: Topics
        contents:
          - topics/splits.ipynb
          - topics/phantoms.ipynb
          - topics/volumes.ipynb
          - topics/paper_b_pipeline.ipynb
          - topics/paper_b_dice.ipynb
          - topics/planes.ipynb
          - topics/transfer_learning.ipynb
          - topics/copy_paste.ipynb
          - topics/prediction.ipynb
          - topics/uncertainty.ipynb
          - topics/robustness.ipynb
          - topics/studies.ipynb
          - topics/comparing_runs.ipynb
          - topics/own_experiment.ipynb
          - topics/other_organs.ipynb
          - topics/synthesis.ipynb
          - topics/survival.ipynb
      - section: Results
        contents:
          - text: Scores and timings
            href: results/index.ipynb
          - results/models.ipynb
          - results/leakage.ipynb
          - results/augmentation.ipynb
          - results/losses.ipynb
      - section: How to
        contents:
          - howto/commands.qmd
          - howto/data.qmd
          - howto/clinical.qmd
          - howto/app.ipynb
          - howto/studies.qmd
          - howto/colab.ipynb
          - howto/contributing.qmd
      - section: Reference
        contents:
          - reference/recipes.ipynb
          - reference/api.ipynb
          - reference/glossary.qmd
