"""The pages of docs/, which the wheel contains, as a reference that programs can query."""
