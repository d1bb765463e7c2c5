//! Aligned text tables.

/// The last column is not padded, so it may be long.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut all = vec![header.map(String::from)];
    all.extend(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    let width = |column: usize| all.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..N).map(|column| width(column).unwrap_or(0)).collect();
    let mut text = String::new();
    for row in &all {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        text += cells.collect::<String>().trim_end();
        text.push('\n');
    }
    text
}

/// A cell may quote a host's output, which must neither break the row nor drive the terminal.
pub fn one_line(cell: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    cell.chars().map(shown).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_and_cells_stay_on_their_row() {
        let rows = [["nœud-1".into(), "a\nb\x1b[2J".into()], ["b".into(), String::new()]];
        let expected = "HOST    DETAIL\nnœud-1  a\\nb\\u{1b}[2J\nb\n";
        assert_eq!(super::table(["HOST", "DETAIL"], rows), expected);
    }
}
