"""Train Stable-Baselines3's PPO, unchanged, to set the cut and the clocks of simulated boards.

pip install stable-baselines3
python examples/sb3_joint.py --steps 20000
"""

import argparse
import statistics

from stable_baselines3 import PPO

from placerd.simulation.joint_env import JointEnv

TEST_SEEDS = range(1000, 1020)


def mean_reward(env, choose):
    rewards = []
    for seed in TEST_SEEDS:
        features, _ = env.reset(seed=seed)
        truncated = False
        while not truncated:
            features, reward, _, truncated, _ = env.step(choose(features))
            rewards.append(reward)
    return statistics.fmean(rewards)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps

    env = JointEnv(objective="throughput", episode_steps=60)
    model = PPO("MlpPolicy", env, gamma=0.8, learning_rate=1e-3, seed=0, device="cpu").learn(steps)

    env.action_space.seed(0)
    at_random = mean_reward(env, lambda _: env.action_space.sample())
    learned = mean_reward(env, lambda features: model.predict(features, deterministic=True)[0])
    print("Reward per step on 20 new simulated clusters; 1 is a cool head working alone.")
    print(f"random actions: {at_random:.2f}\nPPO:            {learned:.2f}")


if __name__ == "__main__":
    main()
