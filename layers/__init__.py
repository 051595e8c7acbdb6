"""What a model's templates are made of, and how they become the units that the engine streams."""
