functions {
  vector kinetics(real t, vector amount, real Vmax, real Km) {
    return [-amount[1], amount[1] - Vmax * amount[2] / (Km + amount[2])]';
  }
}
data {
  int<lower=1> N;
  real dose;
  array[N] real time;
  vector[N] effect;
  real<lower=0> Vmax; // from here on: one draw from the parent
  real<lower=0> Km;
}
transformed data {
  vector[N] level = to_vector(ode_rk45(kinetics, [dose, 0]', 0, time, Vmax, Km)[:, 2]);
}
parameters {
  real<lower=0> Emax;
  real<lower=0> EC50;
  real<lower=0> sigma;
}
model {
  Emax ~ lognormal(2, 0.5);
  EC50 ~ lognormal(1, 0.5);
  sigma ~ exponential(1);
  effect ~ normal(Emax * level ./ (EC50 + level), sigma);
}
