"""Expenses that a colleague approves: a Django application with a Celery worker."""
