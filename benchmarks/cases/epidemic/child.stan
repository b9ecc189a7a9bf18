functions {
  vector sir(real t, vector y, real contact, real recovery) {
    return [-contact * y[1] * y[2], (contact * y[1] - recovery) * y[2]]';
  }
}
data {
  int<lower=1> N;
  array[N] real day;
  array[N] int<lower=0> admitted;
  real contact; // from here on: one draw from the parent
  real recovery;
}
transformed data {
  vector[N] ill = to_vector(ode_rk45(sir, [0.99, 0.01]', 0, day, contact, recovery)[:, 2]);
}
parameters {
  real<lower=0> background;
  real<lower=0> rate;
  real<lower=0> dispersion;
}
model {
  background ~ lognormal(1, 1);
  rate ~ lognormal(5, 1);
  dispersion ~ gamma(4, 0.4);
  admitted ~ neg_binomial_2(background + rate * ill, dispersion);
}
