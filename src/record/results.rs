//! The results file: a CSV table with one row per run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use indexmap::IndexMap;

use super::{Node, Run, VERSION};
use crate::base::error::{Context, Result};
use crate::base::stored;

/// Another run holds the lock only while it adds its own row.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Columns that labels and metrics cannot take.
pub const FIXED_COLUMNS: [&str; 9] =
    ["version", "run", "job", "started", "seconds", "hosts", "exit_code", "cause", "record"];

/// A metric over all the processes that printed it, from the last value of each.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Total {
    pub mean: f64,
    pub sum: f64,
    pub processes: usize,
}

pub fn totals(nodes: &[Node]) -> BTreeMap<&str, Total> {
    let mut totals = BTreeMap::<_, Total>::new();
    for (name, by_process) in nodes.iter().flat_map(|node| &node.metrics) {
        for figure in by_process.values() {
            let total = totals.entry(name.as_str()).or_default();
            total.sum += figure.last;
            total.processes += 1;
            total.mean = total.sum / total.processes as f64;
        }
    }
    totals
}

/// Drops the noise that adding binary fractions leaves in the last digits.
pub fn figure_text(value: f64) -> String {
    let rounded = || format!("{value:.11e}").parse().unwrap_or(value).to_string();
    super::number::name(value).map_or_else(rounded, String::from)
}

pub fn append(path: &Path, run: &Run, nodes: &[Node], record: Option<&Path>) -> Result<()> {
    add_row(path, &row(run, nodes, record))
        .or_infrastructure(format_args!("cannot add a row to {}", path.display()))
}

fn row(run: &Run, nodes: &[Node], record: Option<&Path>) -> IndexMap<String, String> {
    let started = UNIX_EPOCH + Duration::from_secs((run.started as u64).min(u32::MAX.into()));
    let fixed = [
        VERSION.to_string(),
        run.id.clone(),
        run.job.clone(),
        humantime::format_rfc3339_seconds(started).to_string(),
        format!("{:.3}", run.ended - run.started),
        run.hosts.len().to_string(),
        run.exit_code.to_string(),
        run.failure.as_ref().map(|failure| failure.summary.clone()).unwrap_or_default(),
        record.map(|record| record.display().to_string()).unwrap_or_default(),
    ];
    let mut cells: Vec<_> = FIXED_COLUMNS.map(String::from).into_iter().zip(fixed).collect();
    cells.extend(run.labels.clone());
    for (name, total) in totals(nodes) {
        cells.push((name.to_owned(), figure_text(total.mean)));
        cells.push((format!("{name}_sum"), figure_text(total.sum)));
    }
    cells.into_iter().map(|(column, cell)| (inert(column), inert(cell))).collect()
}

/// A spreadsheet runs a cell that starts like a formula, and a cause may quote the job's output.
fn inert(cell: String) -> String {
    let formula =
        cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']);
    let number = cell.parse::<f64>().is_ok_and(f64::is_finite) || cell == "-inf";
    if formula && !number { format!("'{cell}") } else { cell }
}

/// The file is replaced whole, so a full disk or a kill loses no earlier row.
fn add_row(path: &Path, row: &IndexMap<String, String>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut locked = lock(path)?;
    let mut before = Vec::new();
    locked.read_to_end(&mut before)?;
    let path = path.canonicalize()?;
    stored::replace(&path, &with_row(&before, row)?)?;
    // Some file systems refuse this, and the rows are safe either way.
    let _ = fs::set_permissions(&path, locked.metadata()?.permissions());
    Ok(())
}

fn lock(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // The previous holder replaced the file, perhaps after we opened it.
        if stored::try_lock(&file) && file.metadata()?.ino() == path.metadata()?.ino() {
            return Ok(file);
        }
        if Instant::now() > deadline {
            return Err(io::Error::other("another process keeps it locked"));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// New columns go to the right. The user's own columns and rows stay, in any encoding
/// but UTF-16, which becomes UTF-8.
fn with_row(before: &[u8], row: &IndexMap<String, String>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.utf8_passthru(true).strip_bom(true).build(before).read_to_end(&mut text)?;
    // Excel needs its byte order mark back, to read the file as Unicode.
    let mark = Encoding::for_bom(before).map_or("", |_| "\u{feff}");
    // Spreadsheets save semicolons where the comma is the decimal mark, and tabs with UTF-16.
    let delimiter = match text.strip_prefix(b"version") {
        Some(&[delimiter @ (b';' | b'\t'), ..]) => delimiter,
        _ => b',',
    };
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(delimiter);
    let mut rows = reader.from_reader(&text[..]).into_byte_records();
    let mut header = rows.next().transpose()?.unwrap_or_default();
    for column in row.keys() {
        if !header.iter().any(|known| known.trim_ascii() == column.as_bytes()) {
            header.push_field(column.as_bytes());
        }
    }

    let mut writer = csv::WriterBuilder::new();
    let mut writer = writer.flexible(true).delimiter(delimiter).from_writer(Vec::from(mark));
    writer.write_byte_record(&header)?;
    for earlier in rows {
        let mut earlier = earlier?;
        (earlier.len()..header.len()).for_each(|_| earlier.push_field(b""));
        writer.write_byte_record(&earlier)?;
    }
    let cell = |column: &[u8]| row.get(String::from_utf8_lossy(column).trim());
    writer.write_record(header.iter().map(|column| cell(column).map_or("", String::as_str)))?;
    writer.into_inner().map_err(|failed| failed.into_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells(pairs: &[(&str, &str)]) -> IndexMap<String, String> {
        pairs.iter().map(|(column, cell)| (column.to_string(), cell.to_string())).collect()
    }

    #[test]
    fn formulas_become_text_and_numbers_stay_numbers() {
        for formula in ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "-info"] {
            assert_eq!(inert(formula.into()), format!("'{formula}"));
        }
        for harmless in ["-1.5", "+3", "-1e-7", "-inf", "a=b", ""] {
            assert_eq!(inert(harmless.into()), harmless);
        }
    }

    #[test]
    fn a_file_saved_by_a_spreadsheet_keeps_its_rows_and_gains_columns() {
        let row = cells(&[("version", "1"), ("loss", "0.5"), ("cause", "a \"b\",\nc")]);
        let after = with_row(b"\xef\xbb\xbfversion, notes\r\n\r\n1,caf\xe9", &row).unwrap();
        let expected =
            b"\xef\xbb\xbfversion, notes,loss,cause\n1,caf\xe9,,\n1,,0.5,\"a \"\"b\"\",\nc\"\n";
        assert_eq!(after, expected);
        let after = with_row(b"version;loss\n1;0,7\n", &cells(&[("loss", "0.5")])).unwrap();
        assert_eq!(after, b"version;loss\n1;0,7\n;0.5\n");
    }

    #[test]
    fn a_file_saved_as_unicode_text_stays_readable() {
        let units = "\u{feff}version\tnotes\r\n1\tcafé\r\n".encode_utf16();
        let before: Vec<u8> = units.flat_map(u16::to_le_bytes).collect();
        let after = with_row(&before, &cells(&[("version", "1")])).unwrap();
        assert_eq!(after, "\u{feff}version\tnotes\n1\tcafé\n1\t\n".as_bytes());
    }

    #[test]
    fn runs_that_end_together_each_get_their_row() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("results.csv");
        std::thread::scope(|scope| {
            for run in 0..8 {
                let row = cells(&[("run", &run.to_string())]);
                let path = &path;
                scope.spawn(move || add_row(path, &row).unwrap());
            }
        });
        let text = fs::read_to_string(path).unwrap();
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["0", "1", "2", "3", "4", "5", "6", "7", "run"]);
    }

    #[test]
    fn sums_are_free_of_rounding_noise() {
        assert_eq!(figure_text(0.1 + 0.2), "0.3");
        assert_eq!(figure_text(1234.5), "1234.5");
    }
}
