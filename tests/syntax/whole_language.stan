// Every construct of the language, in a program that stanc accepts.
functions {
  real twice(real x);
  real twice(real x) { return 2 * x; }
  /**
   * A density of one's own.
   */
  real mine_lpdf(real y, data array[,] real table, tuple(real, array[] int) pair) {
    if (y < 0) reject("negative: ", y);
    else if (y > 1e300) fatal_error("too large // not a comment");
    else ;
    return -y + table[1, 1] * pair.1 + pair.2[1];
  }
  void tilt_lp(real x) { target += -.5 * x ^ 2; return; }
  real stretch_jacobian(real x) { jacobian += x; return exp(x); }
  real part(array[] real slice, int start, int end, real mu) { return normal_lpdf(slice | mu, 1); }
}
data {
  int<lower=1> N, M;  // two at once
  array[N] real<lower=-1, upper=(N > 2 ? 3 : 4)> y;
  array[N, M] real table;
  tuple(real<lower=0>, array[2] int) pair;
  array[2] tuple(vector[N], tuple(int, complex)) nested;
  complex_vector[N] cv; complex_row_vector[N] cr; complex_matrix[N, M] cm;
}
transformed data {
  int big = 1_000 %/% 3 % 2, small = !big || big && N != M;
  complex z = 1.5 - 2.e-3i;
  row_vector[0] nothing = [];
  matrix[2, 2] A = [[1, 2], [3, 4]];
  vector[2] b = A \ [1, 2]' .* (A')[:, 1] ./ A[1]' .^ 2;
  real u; int k;
  (u, k) = (2.0, nested[1].2.1);
  b[1:] .*= b[:2]; b ./= b[]; u -= 1; u *= 2; u /= -(-3); k += {1, 2}[1];
  while (1) { if (k > 3) break; else { k += 1; continue; } }
}
parameters {
  real<offset=1, multiplier=2> mu;
  vector<upper=mu>[N] v; row_vector[N] r; matrix<lower=0>[N, M] m;
  simplex[N] s; unit_vector[N] unit; ordered[N] o; positive_ordered[N] p;
  sum_to_zero_vector[N] zero; sum_to_zero_matrix[N, M] zeros;
  row_stochastic_matrix[N, M] by_row; column_stochastic_matrix[N, M] by_column;
  cholesky_factor_corr[N] L; cholesky_factor_cov[N] square_root; cholesky_factor_cov[N + M, M] tall;
  corr_matrix[N] R; cov_matrix[N] S;
}
transformed parameters {
  real T = stretch_jacobian(mu);
  jacobian += mu;
}
model {
  profile("prior") { mu ~ normal(0, 1) T[0, ]; T ~ std_normal() T[, 2]; }
  for (each in y) each ~ mine(table, pair);
  for (i in (N > 1 ? 1 : 2):N - 1) { { v[i] ~ normal(target(), 1) T[-1, 1]; } }
  target += normal_lupdf(v | 0, 1) + log(normal_cdf(mu | 0, 1)) + normal_lccdf(mu | 0, 1) + std_normal_lpdf(mu |);
  target += reduce_sum(part, y, 1, mu);
  tilt_lp(mu);
  {mu, T} ~ normal(0, 1);
  // The last word.
}
generated quantities {
  real drawn = normal_rng(mu, 1);
  print("drawn: ", drawn);
}
