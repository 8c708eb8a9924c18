from django.db import models


class Order(models.Model):
    placed = models.DateTimeField()
    billed = models.IntegerField(default=0)
