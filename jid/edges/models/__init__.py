"""An identified ODE to use: simulate it, score it, export it, and design for it."""
