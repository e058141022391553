//! The CSV file of `--each-row`, as people type it and as spreadsheets save it.

use std::path::Path;

use crate::Axis;
use crate::model::error::{Error, Result};
use crate::model::sweep::NameUsage;
use crate::model::text::{shorten, some_of};
use crate::model::text_file::{Lookalike, Problem};

const NAMES_FIRST: &str = "the first row must have the names, such as `lr,seed`";
/// So many rows at the top are searched for the real names.
const TOP: usize = 10;

/// A row that has anything in it.
struct Row {
    line: usize,
    /// Without the empty ones at its end.
    fields: Vec<String>,
    width: usize,
}

/// Spreadsheets separate fields by commas, semicolons or tabs, by their language, and do not say which.
pub fn axis(text: &str) -> Result<Axis, Problem> {
    if let Some([separator, b'\n', ..]) = text.strip_prefix("sep=").map(str::as_bytes) {
        return table(rows(&text["sep=,".len()..], char::from(*separator))?);
    }
    let (mut best, mut of_commas) = (None, None);
    for separator in [',', ';', '\t'].into_iter().filter(|&separator| separator == ',' || text.contains(separator)) {
        let rows = rows(text, separator);
        let splits_names = rows.as_ref().is_ok_and(|rows| rows.first().is_some_and(|names| names.width > 1));
        match (&best, rows.and_then(table)) {
            (_, reading) if !splits_names => of_commas = of_commas.or(Some(reading)),
            (Some(Ok(one)), Ok(other)) if *one != other => {
                let advice = "its fields could be separated in two ways; make the first line `sep=,` or `sep=;`";
                return Err(Problem::new(1, advice));
            }
            (None, reading) | (Some(Err(_)), reading @ Ok(_)) => best = Some(reading),
            (Some(_), _) => {}
        }
    }
    best.or(of_commas).unwrap_or_else(|| Ok(Axis::default()))
}

/// From the row of names on.
fn rows(text: &str, separator: char) -> Result<Vec<Row>, Problem> {
    let text = without_padding(text, separator)?;
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.delimiter(separator as u8).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut rows = Vec::new();
    // From text, and with rows of any length, it cannot fail.
    for record in reader.into_records().flatten() {
        let Some(last) = Vec::from_iter(&record).iter().rposition(|field| !field.trim().is_empty()) else { continue };
        // A record is said to begin at the empty lines before it.
        let (line, start) = record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
        let line = line + text.bytes().skip(start).take_while(|&byte| byte == b'\n').count();
        rows.push(Row { line, fields: record.iter().take(last + 1).map(Into::into).collect(), width: record.len() });
    }
    rows.drain(..titles_in(&rows));
    Ok(rows)
}

/// Takes out the blanks around each field. The reader would keep those, and see no quote that comes after one.
fn without_padding(text: &str, separator: char) -> Result<String, Problem> {
    let ends_field = |c: char| c == separator || c == '\n';
    let is_padding = |c: char| !ends_field(c) && (c.is_whitespace() || Lookalike::of(c).is_some_and(|c| c.is_blank()));
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    while !rest.is_empty() {
        rest = rest.trim_start_matches(is_padding);
        let mut quoted = 0;
        while rest[quoted..].starts_with('"') {
            quoted += 2 + rest[quoted + 1..].find('"').ok_or_else(|| {
                let line = 1 + out.matches('\n').count();
                Problem::new(line, "a quote is not closed, so the rest of the file would be one value")
            })?;
        }
        let (field, after) = rest.split_at(rest[quoted..].find(ends_field).map_or(rest.len(), |end| quoted + end));
        out += field.trim_end_matches(is_padding);
        let mut after = after.chars();
        out.extend(after.next());
        rest = after.as_str();
    }
    Ok(out)
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

fn is_number(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_digit()) && text.replace(',', ".").parse::<f64>().is_ok()
}

/// How many rows are a title or a comment: lines of one field, above a row of several names.
fn titles_in(rows: &[Row]) -> usize {
    let is_title = |row: &&Row| row.fields.len() == 1 || row.fields[0].starts_with("# ");
    let count = rows.iter().take_while(is_title).count();
    let Some((names, last)) = rows.get(count).zip(rows[..count].last()) else { return 0 };
    // One word straight above them could as well be the name of a single column, whose values lack their quotes.
    let stands_apart = !is_identifier(&rows[0].fields[0]) || names.line > last.line + 1 || last.width >= names.width;
    let has_letters = |name: &String| name.is_empty() || name.starts_with(|c: char| c.is_alphabetic() || c == '_');
    if count <= TOP && stands_apart && names.fields.iter().all(has_letters) { count } else { 0 }
}

fn table(rows: Vec<Row>) -> Result<Axis, Problem> {
    let mut rows = rows.into_iter().peekable();
    let Some(Row { line, fields: names, .. }) = rows.next() else { return Ok(Axis::default()) };
    let names: Vec<&str> = names.iter().map(|name| name.trim()).collect();
    let below = rows.peek().map_or(&[][..], |row| &row.fields);
    let looks_like_value =
        |&(column, name): &(usize, &&str)| is_value(name, below.get(column).map_or("", String::as_str));
    if let Some((_, value)) = names.iter().enumerate().find(looks_like_value) {
        let value = shorten(value, 40);
        return Err(Problem::new(line, format_args!("{value:?} is a value, not a name; {NAMES_FIRST}, as its header")));
    }
    let mut values = Vec::new();
    while let Some(Row { line, mut fields, width }) = rows.next() {
        // Files that were joined each bring their own.
        if fields == names {
            continue;
        }
        if values.is_empty() && names.len() > 1 && fields.iter().all(|field| is_unit_or_rule(field)) {
            return Err(Problem::new(line, "this row of units or dashes would be a run; delete it"));
        }
        if width < names.len() {
            let advice = "look for a lost separator, a quote that is not closed, or a remark that is no run";
            return Err(Problem::new(line, format_args!("it has fewer fields than there are names; {advice}")));
        }
        let is_unnamed = |(column, field): (usize, &String)| {
            !field.is_empty() && names.get(column).is_none_or(|name| name.is_empty())
        };
        if let Some(column) = fields.iter().enumerate().position(is_unnamed) {
            let advice = "name it in the first row, take out any title or index, or put quotes around a value with the \
                          separator in it";
            return Err(Problem::new(line, format_args!("column {} has a value and no name; {advice}", column + 1)));
        }
        let is_sum =
            ["total", "totals", "grand total"].contains(&fields[0].trim_end_matches(':').to_lowercase().as_str());
        if is_sum
            && rows.peek().is_none()
            && names.len() > 1
            && fields[1..].iter().all(|f| f.is_empty() || is_number(f))
        {
            return Err(Problem::new(line, "this row of totals would be a run; delete it, or move it up if it is one"));
        }
        fields.resize(names.len(), String::new());
        values.extend(names.iter().zip(fields).filter(|(name, _)| !name.is_empty()).map(|(_, field)| field));
    }
    Ok(Axis { names: names.into_iter().filter(|name| !name.is_empty()).map(Into::into).collect(), values })
}

/// `(ms)` or `---`, as under the names of a table that is meant for reading.
fn is_unit_or_rule(field: &str) -> bool {
    let inside = field.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    field.chars().all(|c| c == '-')
        || inside.is_some_and(|unit| !unit.contains(|c: char| c == ',' || c.is_ascii_digit()))
}

/// Whether a field of the first row is a number, or a path like the one below it.
fn is_value(field: &str, below: &str) -> bool {
    let [ending, ending_below] = [field, below].map(|path| Path::new(path).extension());
    is_number(field) || (field.contains('/') && below.contains('/')) || (ending.is_some() && ending == ending_below)
}

/// Words look alike as a title, as names and as values, so only the job can tell which the first row held.
pub fn doubt_about_names(axis: &Axis, usage: &NameUsage) -> Result<Option<String>> {
    if usage.has_any_of(axis) {
        // It could as well be a list, as of GPUs.
        let decimal = axis.values.iter().find(|value| value.contains(',') && is_number(value));
        return Ok(
            decimal.map(|value| format!("{value} is passed as it is; if it is one number, save it with a point"))
        );
    }
    let names = some_of(axis.names.iter().map(|name| format!("{:?}", shorten(name, 40))));
    let mut top = axis.values.iter().take(TOP * axis.names.len()).take(200);
    if let Some(name) = top.find(|value| is_identifier(value) && usage.has(value)) {
        return Err(Error::invalid(format_args!(
            "the job uses {name}, which is below the first row, {names}; {NAMES_FIRST}, so delete any title above them"
        )));
    }
    if let Some(word) = usage.stray() {
        return Err(Error::invalid(format_args!(
            "the job uses {{{word}}}, but the names in the header are {names}; {NAMES_FIRST}"
        )));
    }
    Ok(Some(format!("its first row is no run, but the header, which names the variables {names}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::text_file;

    fn saved(bytes: &[u8]) -> Result<Axis, Problem> {
        text_file::read(bytes, axis)
    }

    #[test]
    fn each_way_that_people_type_and_spreadsheets_save_gives_the_same() {
        let expected = Axis::table(["lr", "note"], [["0,1", " a \"b\"\nc"], ["007", ""]]);
        let clean = "lr,note\n\"0,1\",\" a \"\"b\"\"\nc\"\n007,\n";
        let tabs = "lr\tnote\r\n0,1\t\" a \"\"b\"\"\nc\"\r\n007\t\r\n";
        for bytes in [
            clean.into(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            "lr , note\n \"0,1\", \" a \"\"b\"\"\nc\" \n007\u{a0},\t\n".into(),
            format!("Runs for May\n{clean}lr,note\n").into_bytes(),
            format!("Runs,\nSecond try,\n,\n{clean}").into_bytes(),
            format!("Runs\n\n# by hand, in May\n{clean}").into_bytes(),
            "lr;note;;\n0,1;\" a \"\"b\"\"\nc\";;\n;;;\n007;;;".into(),
            "My runs\nlr;note\n0,1;\" a \"\"b\"\"\nc\"\n007;".into(),
            "sep=;\r\n lr ; note\n0,1;\" a \"\"b\"\"\nc\"\n007;".into(),
            "\u{feff}".encode_utf16().chain(tabs.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(saved(&bytes), Ok(expected.clone()), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn what_cannot_be_read_in_one_way_names_its_line_and_the_cause() {
        for (bytes, line, cause) in [
            (&b"a,b;c\n1,2;3\n"[..], 1, "two ways"),
            (b"lr\n0,1\n", 2, "no name"),
            (b"model\nbert,large\ngpt,small\n", 2, "any title"),
            (b",lr\n0,1\n", 2, "column 1"),
            (b"a,b\n1,2\n\n3\n", 4, "fewer fields"),
            (b"a,b\n1,\"2\n3,4\n", 2, "not closed"),
            (b"a\ncaf\xe9\n", 2, "UTF-8"),
            (b"adam,1e-3\nsgd,1e-2\n", 1, "\"1e-3\" is a value"),
            (b"a.txt\nb.txt\n", 1, "\"a.txt\" is a value"),
            (b"a,b\n(ms),-\n1,2\n", 2, "units"),
            (b"a,b\n1,2\nTotal,2\n", 3, "totals"),
        ] {
            let problem = saved(bytes).unwrap_err();
            assert!(problem.line == line && problem.text.contains(cause), "{problem:?}");
        }
    }
}
