data {
  int<lower=1> n;
  int<lower=1> t;
  vector[n] X_t;
  vector[n] P_t;
  vector[n] Q_t;
  real delta;
}
transformed data {
  vector[n] link = t == 1 ? rep_vector(0, n) : Q_t;
}
parameters {
  real a_t;
  real theta_t;
  real theta_prev;
}
model {
  a_t ~ std_normal();
  theta_t ~ std_normal();
  X_t ~ normal(a_t + P_t * theta_t + link * (theta_prev + delta), 1);
}
