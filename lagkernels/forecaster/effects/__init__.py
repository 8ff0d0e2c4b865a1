"""The effects of covariates, holidays and the calendar, which `auto` removes and adds back."""
