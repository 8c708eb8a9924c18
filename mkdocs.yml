site_name: Lazaretto
strict: true
# Pages are then plain files, which open without a server.
use_directory_urls: false
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, lazaretto]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            line_length: 80

# These paths start at the repository's root: see the hooks.
nav:
  - Start:
      - README.md
      - docs/tutorial.md
      - docs/how-it-works.md
      - docs/guarantees.md
      - docs/performance.md
      - docs/alternatives.md
      - CHANGELOG.md
  - Guides:
      - docs/guides/plain-tasks.md
      - docs/guides/converting.md
      - docs/guides/llm-batch.md
      - docs/guides/backfill.md
      - docs/guides/files.md
      - docs/guides/agents.md
      - docs/guides/long-units.md
      - docs/guides/redo.md
      - docs/guides/speed.md
      - docs/guides/recipes.md
      - docs/guides/testing.md
      - docs/guides/deploying.md
      - docs/guides/monitoring.md
      - docs/guides/flower.md
      - docs/guides/on-call.md
  - Reference:
      - docs/reference/README.md
      - Python:
          - docs/reference/api/jobs.md
          - docs/reference/api/units.md
          - docs/reference/api/errors.md
          - docs/reference/api/sources.md
          - docs/reference/api/operations.md
          - docs/reference/api/reports.md
          - docs/reference/api/testing.md
          - docs/reference/api/agents.md
      - Look-up tables:
          - docs/reference/commands.md
          - docs/reference/options.md
          - docs/reference/settings.md
          - docs/reference/routes.md
          - docs/reference/metrics.md
          - docs/reference/glossary.md
          - docs/reference/supported.md
      - How jobs behave:
          - docs/reference/stages.md
          - docs/reference/failures.md
          - docs/reference/values.md
          - docs/reference/sources.md
          - docs/reference/file-formats.md
          - docs/reference/parallel.md
          - docs/reference/transactions.md
          - docs/reference/pilots.md
          - docs/reference/limits.md
          - docs/reference/inner-steps.md
          - docs/reference/redo.md
          - docs/reference/agents.md
          - docs/reference/agent-libraries.md
          - docs/reference/celery.md
      - Operating them:
          - docs/reference/quarantine.md
          - docs/reference/plain-tasks.md
          - docs/reference/exports.md
          - docs/reference/job-pages.md
          - docs/reference/stores.md
          - docs/reference/workers.md
          - docs/reference/outages.md
          - docs/reference/retention.md
          - docs/reference/local.md
          - docs/reference/format.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/test-methods.md
