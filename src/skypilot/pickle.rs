//! Just enough of Python's pickles: writing plain values and calls, and reading one flat object.
//! Reading runs nothing, and takes time and memory in proportion to the input.

use std::collections::HashMap;
use std::rc::Rc;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    List(Vec<Value>),
    Dict(Vec<(&'static str, Value)>),
    /// A class, by module and name, called with these arguments.
    Call(&'static str, &'static str, Vec<Value>),
}

impl Value {
    pub fn text(text: impl AsRef<str>) -> Self {
        Self::Text(text.as_ref().into())
    }

    /// In protocol 2, which every Python 3 reads.
    pub fn pickled(&self) -> Vec<u8> {
        let mut out = vec![0x80, 2];
        self.write(&mut out);
        out.push(b'.');
        out
    }

    fn write(&self, out: &mut Vec<u8>) {
        let sequence = |out: &mut Vec<u8>, items: &[Self], closing: &[u8]| {
            out.push(b'(');
            for item in items {
                item.write(out);
            }
            out.extend(closing);
        };
        match self {
            Self::None => out.push(b'N'),
            Self::Bool(truth) => out.push(if *truth { 0x88 } else { 0x89 }),
            Self::Int(number) => out.extend([0x8a, 8].into_iter().chain(number.to_le_bytes())),
            Self::Float(number) => out.extend([b'G'].into_iter().chain(number.to_be_bytes())),
            Self::Text(text) => out.extend([b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()),
            Self::List(items) => sequence(out, items, b"l"),
            Self::Dict(entries) => {
                let flat: Vec<_> = entries.iter().flat_map(|(key, value)| [Self::text(key), value.clone()]).collect();
                sequence(out, &flat, b"d");
            }
            Self::Call(module, name, arguments) => {
                out.extend(format!("c{module}\n{name}\n").bytes());
                sequence(out, arguments, b"tR");
            }
        }
    }
}

/// An instance whose attributes are plain values. An enum's member reads as its value or its name.
#[derive(Debug, Default, PartialEq)]
pub struct Object {
    arguments: Vec<Value>,
    attributes: Vec<Value>,
}

impl Object {
    pub fn unpickled(input: &[u8]) -> Option<Self> {
        Unpickler { input, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() }.run()
    }

    /// The attribute with this name, or else the constructor's argument at this position.
    pub fn get(&self, name: &str, position: usize) -> Option<&Value> {
        let named = self.attributes.chunks_exact(2).find(|pair| pair[0] == Value::text(name));
        named.map(|pair| &pair[1]).or(self.arguments.get(position))
    }
}

/// Containers hold only plain values, so nothing nests.
enum Item {
    Plain(Value),
    /// A tuple, a list, or a dict's keys and values in turn.
    Several(Vec<Value>),
    Instance(Object),
}

impl Item {
    fn flattened(self) -> Value {
        match self {
            Self::Plain(value) => value,
            Self::Several(_) => Value::None,
            Self::Instance(mut object) => object.arguments.pop().unwrap_or(Value::None),
        }
    }
}

struct Unpickler<'a> {
    input: &'a [u8],
    stack: Vec<Item>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value>,
}

impl<'a> Unpickler<'a> {
    fn run(mut self) -> Option<Object> {
        loop {
            let [opcode] = self.array()?;
            if opcode == b'.' {
                return if let Item::Instance(object) = self.stack.pop()? { Some(object) } else { None };
            }
            match self.plain(opcode) {
                Some(value) => self.stack.push(Item::Plain(value?)),
                None => self.structure(opcode)?,
            }
        }
    }

    /// `None` if the opcode makes no plain value, and `Some(None)` if what follows it is wrong.
    fn plain(&mut self, opcode: u8) -> Option<Option<Value>> {
        let text = |bytes: &[u8]| Value::text(String::from_utf8_lossy(bytes));
        Some(match opcode {
            b'N' => Some(Value::None),
            0x88 | 0x89 => Some(Value::Bool(opcode == 0x88)),
            b'K' | b'M' => self.count(if opcode == b'K' { 1 } else { 2 }).map(|number| Value::Int(number as i64)),
            b'J' => self.array().map(|bytes| Value::Int(i32::from_le_bytes(bytes).into())),
            0x8a => self.counted(1).filter(|bytes| bytes.len() <= 8).map(|bytes| {
                let sign = if bytes.last().is_some_and(|top| *top > 127) { -1 } else { 0 };
                Value::Int(bytes.iter().rev().fold(sign, |number, &byte| (number << 8) | i64::from(byte)))
            }),
            b'I' | b'L' => self.line().and_then(|line| match line {
                "00" | "01" => Some(Value::Bool(line == "01")),
                _ => line.trim_end_matches('L').parse().ok().map(Value::Int),
            }),
            b'G' => self.array().map(|bytes| Value::Float(f64::from_be_bytes(bytes))),
            b'F' => self.line().and_then(|line| line.parse().ok()).map(Value::Float),
            0x8c | b'X' => self.counted(if opcode == b'X' { 4 } else { 1 }).map(text),
            b'V' | b'S' => self.line().map(|line| Value::text(line.trim_matches('\''))),
            // A class is of no interest.
            b'c' => self.line().and(self.line()).map(|_| Value::None),
            0x93 => self.top(2).map(|_| Value::None),
            b'h' | b'j' | b'g' => self.index(opcode).and_then(|index| self.memo.get(&index).cloned()),
            _ => return None,
        })
    }

    fn structure(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 | 0x95 => _ = self.take(if opcode == 0x80 { 1 } else { 8 })?,
            b'(' => self.marks.push(self.stack.len()),
            0x94 | b'q' | b'r' | b'p' => {
                let index = if opcode == 0x94 { self.memo.len() } else { self.index(opcode)? };
                let value = if let Item::Plain(value) = self.stack.last()? { value.clone() } else { Value::None };
                self.memo.insert(index, value);
            }
            b')' | b'}' | b']' | 0x85..=0x87 | b't' | b'd' | b'l' => {
                let values = match opcode {
                    0x85..=0x87 => self.top(usize::from(opcode - 0x84))?,
                    b't' | b'd' | b'l' => self.since_mark()?,
                    _ => Vec::new(),
                };
                self.stack.push(Item::Several(values));
            }
            b's' | b'u' => {
                let added = if opcode == b's' { self.top(2)? } else { self.since_mark()? };
                let Item::Several(values) = self.stack.last_mut()? else { return None };
                values.extend(added);
            }
            b'R' | 0x81 => {
                let Item::Several(arguments) = self.stack.pop()? else { return None };
                *self.stack.last_mut()? = Item::Instance(Object { arguments, attributes: Vec::new() });
            }
            b'b' => match (self.stack.pop()?, self.stack.last_mut()?) {
                (Item::Several(attributes), Item::Instance(object)) => object.attributes = attributes,
                _ => return None,
            },
            _ => return None,
        }
        Some(())
    }

    fn top(&mut self, count: usize) -> Option<Vec<Value>> {
        Some(self.stack.drain(self.stack.len().checked_sub(count)?..).map(Item::flattened).collect())
    }

    fn since_mark(&mut self) -> Option<Vec<Value>> {
        let mark = self.marks.pop()?;
        self.top(self.stack.len().checked_sub(mark)?)
    }

    fn index(&mut self, opcode: u8) -> Option<usize> {
        match opcode {
            b'h' | b'q' => self.count(1),
            b'j' | b'r' => self.count(4),
            _ => self.line()?.parse().ok(),
        }
    }

    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.input.split_off(..length)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn count(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().rev().fold(0, |count, &byte| (count << 8) | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.count(width)?;
        self.take(length)
    }

    /// Text that is not UTF-8 reads as empty.
    fn line(&mut self) -> Option<&'a str> {
        let line = self.take(memchr::memchr(b'\n', self.input)? + 1)?;
        Some(str::from_utf8(line).unwrap_or_default().trim_end_matches('\n'))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `pickle.dumps` of an object with `a = -5`, `b = "x"`, `c = b`, and `d` an enum's member.
    const FROM_PYTHON: &[u8] = b"\x80\x04\x95\x00\0\0\0\0\0\0\0\x8c\x01m\x94\x8c\x01C\x94\x93\x94)\x81\x94}\x94(\
        \x8c\x01a\x94J\xfb\xff\xff\xff\x8c\x01b\x94\x8c\x01x\x94\x8c\x01c\x94h\x07\
        \x8c\x01d\x94h\x00\x8c\x01E\x94\x93\x94\x8c\x04jobs\x94\x85\x94R\x94ub.";

    #[test]
    fn it_reads_what_python_writes() {
        let object = Object::unpickled(FROM_PYTHON).unwrap();
        let found = ["a", "b", "c", "d"].map(|name| object.get(name, 0).cloned().unwrap());
        assert_eq!(found, [Value::Int(-5), Value::text("x"), Value::text("x"), Value::text("jobs")]);
        let by_hand = Object::unpickled(b"cm\nC\n(I7\nF1.5\nVx\ncm\nE\n(Vjobs\ntRI01\ntR.").unwrap();
        assert_eq!(by_hand.arguments[3..], [Value::text("jobs"), Value::Bool(true)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_reads_what_it_writes(number: i64, real in -1e18..1e18f64, text: String, truth: bool) {
            let arguments = vec![Value::Int(number), Value::Float(real), Value::text(text), Value::Bool(truth)];
            let read = Object::unpickled(&Value::Call("m", "C", arguments.clone()).pickled());
            prop_assert_eq!(read.map(|object| object.arguments), Some(arguments));
        }

        #[test]
        fn a_pickle_that_is_damaged_and_cut_short_is_refused(at in 0..FROM_PYTHON.len() - 2, byte: u8) {
            let mut damaged = FROM_PYTHON[..FROM_PYTHON.len() - 1].to_vec();
            damaged[at] = if byte == b'.' { 0 } else { byte };
            prop_assert_eq!(Object::unpickled(&damaged), None);
        }
    }
}
