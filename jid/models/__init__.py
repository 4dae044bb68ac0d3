"""The one model: equations, unknowns and sensors, to simulate, score, export and save."""
