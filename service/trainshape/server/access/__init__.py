"""Who is calling: tokens and JWTs."""
