"""One PostgreSQL database holds Django's tables and ilmek's."""

import os
import secrets

from sqlalchemy import make_url

DATABASE_URL = os.environ.get("ILMEK_DATABASE_URL", "postgresql://localhost/expenses")
CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost")
SECRET_KEY = os.environ.get("SECRET_KEY") or secrets.token_hex()

_url = make_url(DATABASE_URL)
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _url.database,
        "USER": _url.username or "",
        "PASSWORD": _url.password or "",
        "HOST": _url.host or "",
        "PORT": _url.port or "",
        "OPTIONS": {"application_name": "django"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "examples.expenses"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
ROOT_URLCONF = "examples.expenses.views"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
