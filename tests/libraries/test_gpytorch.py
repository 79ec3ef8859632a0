import gpytorch
import torch
from gpytorch import kernels, variational

X = torch.linspace(0, 1, 12)
Y = (6 * X).sin() + 0.1 * (40 * X).cos()


class Prior(gpytorch.Module):
    def __init__(self):
        super().__init__()
        self.mean = gpytorch.means.ConstantMean()
        prior = gpytorch.priors.LogNormalPrior(0.0, 1.0)
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(lengthscale_prior=prior))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Exact(gpytorch.models.ExactGP):
    def __init__(self, likelihood):
        super().__init__(X, Y, likelihood)
        self.prior = Prior()

    def forward(self, x):
        return self.prior(x)


class Sparse(gpytorch.models.ApproximateGP):
    def __init__(self):
        posterior = variational.CholeskyVariationalDistribution(4, mean_init_std=0)
        super().__init__(variational.VariationalStrategy(self, X[::3], posterior))
        self.prior = Prior()

    def forward(self, x):
        return self.prior(x)


def fitted(model, objective, targets):
    optimizer, losses = torch.optim.SGD(objective.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(-objective(model(X), targets))
        losses[-1].backward()
        optimizer.step()
    objective.eval()
    with torch.no_grad():
        predicted = objective.likelihood(model(X[:5] + 0.03))
    return losses, predicted.mean, predicted.variance


def test_exact_regression(pytorch):
    model = Exact(likelihood := gpytorch.likelihoods.GaussianLikelihood())
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    pytorch.check(fitted(model, objective, Y), rtol=1e-3)


def test_variational_classification(pytorch):
    model, likelihood = Sparse(), gpytorch.likelihoods.BernoulliLikelihood()
    objective = gpytorch.mlls.VariationalELBO(likelihood, model, len(X))
    pytorch.check(fitted(model, objective, (Y > 0).float()), rtol=1e-3)
