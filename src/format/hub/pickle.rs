//! The pickled dict that holds a Hub chunk. It is parsed as data: the opcodes that name or call
//! Python objects are refused like any unknown byte.

use bytes::{Buf, BufMut};

use crate::error::{Result, error};
use crate::index::Position;

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const EMPTY_DICT: u8 = b'}';
const EMPTY_LIST: u8 = b']';
const EMPTY_TUPLE: u8 = b')';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const BININT: u8 = b'J';
const SHORT_BINUNICODE: u8 = 0x8C;
const BINUNICODE: u8 = b'X';
const SHORT_BINBYTES: u8 = b'C';
const BINBYTES: u8 = b'B';
const BINBYTES8: u8 = 0x8E;
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const TUPLE: u8 = b't';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const MEMOIZE: u8 = 0x94;
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';

pub(super) struct Chunk<'a> {
    pub(super) shape: Position,
    pub(super) dtype: &'a [u8],
    /// The one `data`, or each of the `images`.
    pub(super) payloads: Vec<&'a [u8]>,
}

#[derive(Clone, Copy)]
enum Item<'a> {
    Number(u64),
    /// Text or bytes.
    Bytes(&'a [u8]),
    /// An index into `Machine::groups`, so that sharing one costs nothing.
    Group(usize),
}

impl<'a> Item<'a> {
    fn number(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number),
            _ => None,
        }
    }

    fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    stack: Vec<Item<'a>>,
    marks: Vec<usize>,
    memo: std::collections::HashMap<usize, Item<'a>>,
    /// Tuples, lists and dicts. In a dict, keys and values alternate.
    groups: Vec<Vec<Item<'a>>>,
}

/// `images` is how many the chunk holds, if it is a list of images.
pub(super) fn parse(pickle: &[u8], images: Option<usize>) -> Result<Chunk<'_>> {
    let mut machine = Machine::default();
    let dict = machine.run(pickle, 1000 + 4 * images.unwrap_or(0));
    dict.and_then(|dict| machine.chunk(dict, images.is_some()))
        .ok_or_else(|| {
            error!(
                Corrupt,
                "it is not the pickle of a Hub chunk; restore it or overwrite all of it"
            )
        })
}

fn number(input: &mut &[u8], width: usize) -> Option<usize> {
    input.try_get_uint_le(width).ok()?.try_into().ok()
}

impl<'a> Machine<'a> {
    fn run(&mut self, mut input: &'a [u8], most_steps: usize) -> Option<Item<'a>> {
        for _ in 0..most_steps {
            let opcode = input.try_get_u8().ok()?;
            let operand = match opcode {
                PROTO | BININT1 | SHORT_BINUNICODE | SHORT_BINBYTES | BINPUT | BINGET => {
                    number(&mut input, 1)?
                }
                BININT2 => number(&mut input, 2)?,
                BININT | BINUNICODE | BINBYTES | LONG_BINPUT | LONG_BINGET => {
                    number(&mut input, 4)?
                }
                FRAME | BINBYTES8 => number(&mut input, 8)?,
                MEMOIZE => self.memo.len(),
                TUPLE | APPENDS | SETITEMS => self.stack.len().checked_sub(self.marks.pop()?)?,
                TUPLE1..=TUPLE3 => usize::from(opcode - TUPLE1) + 1,
                APPEND => 1,
                SETITEM => 2,
                _ => 0,
            };
            match opcode {
                PROTO | FRAME => {}
                STOP => return self.stack.pop(),
                MARK => self.marks.push(self.stack.len()),
                BININT1 | BININT2 | BININT => self.stack.push(Item::Number(operand as u64)),
                SHORT_BINUNICODE | BINUNICODE | SHORT_BINBYTES | BINBYTES | BINBYTES8 => {
                    self.stack.push(Item::Bytes(input.split_off(..operand)?));
                }
                EMPTY_DICT | EMPTY_LIST | EMPTY_TUPLE | TUPLE | TUPLE1..=TUPLE3 => {
                    let items = self.take(operand)?;
                    self.stack.push(Item::Group(self.groups.len()));
                    self.groups.push(items);
                }
                APPEND | APPENDS | SETITEM | SETITEMS => {
                    let items = self.take(operand)?;
                    let Item::Group(group) = *self.stack.last()? else {
                        return None;
                    };
                    self.groups[group].extend(items);
                }
                MEMOIZE | BINPUT | LONG_BINPUT => {
                    self.memo.insert(operand, *self.stack.last()?);
                }
                BINGET | LONG_BINGET => self.stack.push(*self.memo.get(&operand)?),
                _ => return None,
            }
        }
        None
    }

    fn take(&mut self, count: usize) -> Option<Vec<Item<'a>>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn items(&self, group: Item<'a>) -> Option<&[Item<'a>]> {
        match group {
            Item::Group(number) => Some(&self.groups[number]),
            _ => None,
        }
    }

    /// As in Python, the last of several values for a key counts.
    fn value(&self, dict: Item<'a>, name: &str) -> Option<Item<'a>> {
        let (pairs, _) = self.items(dict)?.as_chunks::<2>();
        let has_name = |[key, _]: &&[Item; 2]| key.bytes() == Some(name.as_bytes());
        Some(pairs.iter().rfind(has_name)?[1])
    }

    fn chunk(&self, dict: Item<'a>, has_images: bool) -> Option<Chunk<'a>> {
        let mut chunk = Chunk {
            shape: Position::new(),
            dtype: self.value(dict, "dtype")?.bytes()?,
            payloads: Vec::new(),
        };
        for len in self.items(self.value(dict, "shape")?)? {
            chunk.shape.push(len.number()?);
        }
        if has_images {
            for image in self.items(self.value(dict, "images")?)? {
                chunk.payloads.push(image.bytes()?);
            }
        } else {
            chunk.payloads.push(self.value(dict, "data")?.bytes()?);
        }
        Some(chunk)
    }
}

/// Protocol 3, which every Python that runs Hub reads.
pub(super) fn write(chunk: &Chunk, has_images: bool) -> Vec<u8> {
    fn put(out: &mut Vec<u8>, opcode: u8, operand: u64, bytes: &[u8]) {
        out.put_u8(opcode);
        out.put_u32_le(operand as u32);
        out.put_slice(bytes);
    }
    let text = |out: &mut Vec<u8>, text: &[u8]| put(out, BINUNICODE, text.len() as u64, text);
    let payload_bytes: usize = chunk.payloads.iter().map(|it| it.len() + 5).sum();
    let mut out = Vec::with_capacity(payload_bytes + 256);
    out.extend([PROTO, 3, EMPTY_DICT, MARK]);
    text(&mut out, b"shape");
    out.push(MARK);
    for len in &chunk.shape {
        put(&mut out, BININT, *len, &[]);
    }
    out.push(TUPLE);
    text(&mut out, b"dtype");
    text(&mut out, chunk.dtype);
    text(&mut out, if has_images { b"images" } else { b"data" });
    if has_images {
        out.extend([EMPTY_LIST, MARK]);
    }
    for payload in &chunk.payloads {
        put(&mut out, BINBYTES, payload.len() as u64, payload);
    }
    if has_images {
        out.push(APPENDS);
    }
    out.extend([SETITEMS, STOP]);
    out
}
