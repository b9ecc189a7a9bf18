"""Everything that is specific to stanli 0.24. See README.md in this directory."""

from pathlib import Path

from cutstan.engines.form_table import FormTable

VERIFIED_FORMS = FormTable(Path(__file__).with_name("verified_forms.txt"))
