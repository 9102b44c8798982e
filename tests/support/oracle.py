"""Reference answers in 200-digit or exact rational arithmetic. It shares no code with jaxpg.

`Average` and `Total` are limits of the discounted problem, so no structure needs to be found.
"""

import decimal
from decimal import Decimal
from fractions import Fraction

import numpy as np

import jaxpg

decimal.getcontext().prec = 200
exp = np.vectorize(Decimal.exp, otypes=[object])


def exact(array, number=Decimal):
    return np.vectorize(lambda x: number(float(x)), otypes=[object])(array)


def normalised(rows):
    sums = rows.sum(-1, keepdims=True)
    return rows / np.where(sums == 0, 1, sums)


def solve(matrix, right_side):
    """Gauss–Jordan elimination. The matrices here are diagonally dominant."""
    work = np.column_stack([matrix, right_side])
    for i in range(len(work)):
        row = work[i] / work[i, i]
        work -= np.outer(work[:, i], row)
        work[i] = row
    return work[:, -1]


class Oracle:
    """One model and criterion, for policies given as arrays of exact numbers."""

    def __init__(self, mdp, criterion, number=Decimal):
        self.number, self.criterion = number, criterion
        self.transitions = normalised(exact(mdp.transitions, number))
        self.rewards = exact(mdp.rewards, number)
        self.initial = normalised(exact(mdp.initial, number))
        self.mask, self.terminal = np.asarray(mdp.mask), np.asarray(mdp.terminal)
        self.temperature = number(float(criterion.entropy or 0))
        self.tiny = number(1) / 10**60
        discounted = hasattr(criterion, "gamma")
        self.gamma = number(float(criterion.gamma)) if discounted else 1 - self.tiny

    def softmax(self, logits):
        return normalised(exp(exact(logits)))

    def evaluate(self, pi):
        """The fields of an `Evaluation`, and the gradient in softmax logits, as floats."""
        return {name: np.array(value, float) for name, value in self._evaluate(pi).items()}

    def difference_quotient(self, logits):
        """The gradient by central differences, which assumes nothing about its form."""
        gradient, step = np.zeros(np.shape(logits)), Decimal(10) ** -20
        for index in np.ndindex(gradient.shape):
            up, down = self.softmax(logits), self.softmax(logits)
            up[index] *= step.exp()
            down[index] /= step.exp()
            rise = self._evaluate(up)["objective"] - self._evaluate(down)["objective"]
            gradient[index] = rise / (2 * step)
        return gradient

    def results(self, pi):
        """The fields of an `Evaluation`, unrounded."""
        found, bonus = self._evaluate(pi), self._bonus(self._conditioned(pi))
        del found["gradient"]
        return found | {"advantages": found["q_values"] + bonus - found["values"][..., None]}

    def optimum(self, pi, steps):
        """The fields of a `Solution`, after some steps of soft policy iteration from `pi`."""
        for _ in range(steps):
            # Under Average, discounted values rank the closed classes too.
            timed = isinstance(self.criterion, jaxpg.Horizon)
            found = self._by_time(pi) if timed else self._discounted(pi, self.gamma)
            q_values = np.where(self.mask, found["q_values"], Decimal("-Infinity"))
            logits = q_values - q_values.max(-1, keepdims=True)
            pi = self._conditioned(exp(logits / (self.temperature or self.tiny**2)))
        found = self._evaluate(pi)
        del found["gradient"], found["occupancy"]
        return found | {"advantages": found["q_values"] - found["values"][..., None], "policy": pi}

    def _conditioned(self, pi):
        return normalised(np.where(self.terminal[:, None], self.number(1), pi) * self.mask)

    def _evaluate(self, pi):
        pi = self._conditioned(pi)
        if isinstance(self.criterion, jaxpg.Horizon):
            return self._by_time(pi)
        result = self._discounted(pi, self.gamma)
        if isinstance(self.criterion, jaxpg.Average):
            # V = g/ε + h + O(ε), so a second ε separates the gain from the bias.
            other = self._discounted(pi, 1 - 2 * self.tiny)["values"]
            gain = 2 * self.tiny * (result["values"] - other)
            bias = result["values"] - gain / self.tiny
            scaled = {
                name: self.tiny * result[name] for name in ("objective", "occupancy", "gradient")
            }
            q_values = self.rewards - gain[:, None] + self.transitions @ bias
            return scaled | {"gain": gain, "values": bias, "q_values": q_values}
        return result

    def _bonus(self, pi):
        if not self.temperature:
            return 0 * pi
        surprise = np.vectorize(lambda p: -p.ln() if p else p, otypes=[object])(pi)
        return self.temperature * surprise * ~self.terminal[:, None]

    def _discounted(self, pi, gamma):
        chain = (pi[..., None] * self.transitions).sum(1)
        system = exact(np.eye(len(pi)), self.number) - gamma * chain
        bonus = self._bonus(pi)
        values = solve(system, (pi * (self.rewards + bonus)).sum(1))
        occupancy = solve(system.T, self.initial)
        q_values = self.rewards + gamma * (self.transitions @ values)
        return {
            "objective": self.initial @ values,
            "values": values,
            "q_values": q_values,
            "occupancy": occupancy,
            "gradient": occupancy[:, None] * pi * (q_values + bonus - values[:, None]),
        }

    def _by_time(self, pi):
        tables = np.broadcast_to(pi, (self.criterion.steps, *self.rewards.shape))
        values, q_values, occupancy = [0 * self.initial], [], [self.initial]
        for table in tables[::-1]:
            q_values.insert(0, self.rewards + self.gamma * (self.transitions @ values[0]))
            values.insert(0, (table * (q_values[0] + self._bonus(table))).sum(1))
        for table in tables[:-1]:
            flows = (occupancy[-1][:, None] * table)[..., None] * self.transitions
            occupancy.append(self.gamma * flows.sum((0, 1)))
        values, q_values, occupancy = np.array(values[:-1]), np.array(q_values), np.array(occupancy)
        advantages = q_values + self._bonus(tables) - values[..., None]
        gradient = occupancy[..., None] * tables * advantages
        return {
            "objective": self.initial @ values[0],
            "values": values,
            "q_values": q_values,
            "occupancy": occupancy,
            "gradient": gradient if pi.ndim == 3 else gradient.sum(0),
        }


def rational_answer(mdp, pi, criterion):
    return Oracle(mdp, criterion, Fraction).evaluate(exact(pi, Fraction))


def softmax_answer(mdp, logits, criterion):
    oracle = Oracle(mdp, criterion)
    return oracle.evaluate(oracle.softmax(logits))


def relative_error(found, expected):
    """The largest error over the largest entry. NaN counts as infinite."""
    error = np.abs(np.asarray(found, float) - expected).max() / np.abs(expected).max()
    return np.inf if np.isnan(error) else error
