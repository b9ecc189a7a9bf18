// Contact tracing gives the rates of an SIR epidemic, whose course explains overdispersed hospital admissions.
functions {
  vector sir(real t, vector y, real contact, real recovery) {
    return [-contact * y[1] * y[2], (contact * y[1] - recovery) * y[2]]';
  }
}
data {
  int<lower=1> M;
  vector[M] days_ill;
  array[M] int<lower=0> secondary;
  int<lower=1> N;
  array[N] real day;
  array[N] int<lower=0> admitted;
}
parameters {
  real<lower=0> contact;
  real<lower=0> recovery;
  real<lower=0> background;
  real<lower=0> rate;
  real<lower=0> dispersion;
}
model {
  vector[N] ill = to_vector(ode_rk45(sir, [0.99, 0.01]', 0, day, contact, recovery)[:, 2]);
  contact ~ lognormal(-1, 1);
  recovery ~ lognormal(-1.5, 1);
  days_ill ~ exponential(recovery);
  secondary ~ poisson(contact * days_ill);
  background ~ lognormal(1, 1);
  rate ~ lognormal(5, 1);
  dispersion ~ gamma(4, 0.4);
  admitted ~ neg_binomial_2(background + rate * ill, dispersion);
}
