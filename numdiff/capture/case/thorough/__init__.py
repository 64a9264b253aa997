"""What ``--thorough`` adds to a case: varied inputs, and checks that need no second implementation."""
