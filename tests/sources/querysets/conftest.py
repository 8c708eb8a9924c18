"""Django's settings are for a whole process, so test_queryset.py runs these in their own."""

import os

import pytest

collect_ignore_glob = [] if "QUERYSET_DATABASE" in os.environ else ["*"]


def pytest_configure(config):
    if collect_ignore_glob:
        return
    import django
    from django.conf import settings

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    if port := os.environ["QUERYSET_DATABASE"]:
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "test"}
        session = "-c extra_float_digits=-5 -c search_path=querysets"
        database |= {"HOST": "127.0.0.1", "PORT": port, "OPTIONS": {"options": session}}
    settings.configure(DATABASES={"default": database}, USE_TZ=True, INSTALLED_APPS=[__package__])
    django.setup()


@pytest.fixture
def tables():
    """Call it with models to have their tables, empty."""
    from django.db import connection

    made = []

    def make(*models):
        with connection.schema_editor() as editor:
            if connection.vendor == "postgresql":
                editor.execute("CREATE SCHEMA IF NOT EXISTS querysets")
            for model in models:
                editor.create_model(model)
        made.extend(models)

    yield make
    with connection.schema_editor() as editor:
        for model in reversed(made):
            editor.delete_model(model)
