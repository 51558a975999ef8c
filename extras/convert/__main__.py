import score
from extras.convert import main

if __name__ == "__main__":
    score.run(main)
