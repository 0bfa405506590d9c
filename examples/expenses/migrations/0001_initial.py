from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel(
            "Payout",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.UUIDField(unique=True)),
                ("claimant", models.CharField(max_length=150)),
                ("approver", models.CharField(max_length=150)),
                ("cents", models.PositiveIntegerField()),
            ],
        )
    ]
