"""What collecting a program's calls and replaying them agree on: names, operators, flags and the call itself."""
