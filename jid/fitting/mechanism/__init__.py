"""Equations with named parameters and hidden states: what determines them, and their fit."""
