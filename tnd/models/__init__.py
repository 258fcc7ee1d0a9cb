"""Result types. Labels come off and go back on here."""
