import json
import os

given = json.loads(os.environ["SHOP"])

SECRET_KEY = "test"
USE_TZ = True
INSTALLED_APPS = ["orders", "django_celery_results"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["DATABASE_PORT"],
        "USER": "test",
        "NAME": os.environ["DATABASE_NAME"],
        "OPTIONS": {"application_name": "orders"},
    }
}
CELERY_BROKER_URL = given["broker"]
CELERY_RESULT_BACKEND = os.environ.get("RESULTS", given["broker"])
CELERY_RESULT_EXTENDED = True
CELERY_LAZARETTO_LEASE_SECONDS = given["lease_seconds"]
CELERY_LAZARETTO_STORE = given["store"]
CELERY_LAZARETTO_RETRY_BACKOFF_SECONDS = 0
