from django.db import models


class Payout(models.Model):
    key = models.UUIDField(unique=True)  # the step's idempotency key
    claimant = models.CharField(max_length=150)
    approver = models.CharField(max_length=150)
    cents = models.PositiveIntegerField()
