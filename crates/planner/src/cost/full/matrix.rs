//! The little linear algebra that calibration needs, kept here so that the loaded library stays small.

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The factor `L` of a symmetric positive definite matrix `L·Lᵀ`.
#[derive(Clone, Debug, Default)]
pub(super) struct Cholesky {
    rows: Vec<Vec<f64>>,
}

impl Cholesky {
    pub fn new(size: usize, entry: impl Fn(usize, usize) -> f64) -> Self {
        let mut rows: Vec<Vec<f64>> = Vec::with_capacity(size);
        for i in 0..size {
            let mut row = Vec::with_capacity(i + 1);
            for (j, above) in rows.iter().enumerate() {
                row.push((entry(i, j) - dot(&row, above)) / above[j]);
            }
            // Rounding must not leave a negative pivot.
            row.push((entry(i, i) - dot(&row, &row)).max(1e-14).sqrt());
            rows.push(row);
        }
        Self { rows }
    }

    /// `L⁻¹·vector`
    pub fn whiten(&self, vector: &[f64]) -> Vec<f64> {
        let mut white = Vec::with_capacity(vector.len());
        for (i, row) in self.rows.iter().enumerate() {
            white.push((vector[i] - dot(&white, row)) / row[i]);
        }
        white
    }

    /// `vectorᵀ·matrix⁻¹·vector`
    pub fn squared_length(&self, vector: &[f64]) -> f64 {
        let white = self.whiten(vector);
        dot(&white, &white)
    }

    /// `matrix⁻¹·vector`
    pub fn solve(&self, vector: &[f64]) -> Vec<f64> {
        let mut solution = self.whiten(vector);
        for (i, row) in self.rows.iter().enumerate().rev() {
            solution[i] /= row[i];
            for j in 0..i {
                solution[j] -= row[j] * solution[i];
            }
        }
        solution
    }

    pub fn log_determinant(&self) -> f64 {
        self.rows.iter().enumerate().map(|(i, row)| 2.0 * row[i].ln()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solves_a_known_system() {
        let matrix = [[4.0, 2.0, 0.0], [2.0, 5.0, 2.0], [0.0, 2.0, 10.0]];
        let factor = Cholesky::new(3, |i, j| matrix[i][j]);
        for (found, expected) in factor.solve(&[0.0, -2.0, 26.0]).into_iter().zip([1.0, -2.0, 3.0]) {
            assert!((found - expected).abs() < 1e-12, "{found}");
        }
        assert!((factor.log_determinant() - 144f64.ln()).abs() < 1e-12);
    }
}
