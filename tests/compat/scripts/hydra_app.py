import hydra
from classifier import train


@hydra.main(config_path="conf", config_name="train", version_base=None)
def main(config):
    train(config.epochs, config.batch_size)


if __name__ == "__main__":
    main()
