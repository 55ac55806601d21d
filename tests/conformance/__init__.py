"""One suite that every algorithm of every back end passes without being listed in it."""
