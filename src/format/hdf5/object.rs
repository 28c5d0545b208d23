//! A group or a dataset, as the list of messages in its object header.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use rust_hdf5::format::fractal_heap::{FractalHeapHeader, HeapId, read_object};
use rust_hdf5::format::messages::continuation::ContinuationMessage;
use rust_hdf5::format::messages::superblock_ext::SharedMessageTableMessage;
use rust_hdf5::format::messages::{
    MSG_DATA_LAYOUT, MSG_FLAG_SHARED, MSG_LINK_INFO, MSG_NULL, MSG_OBJ_HEADER_CONTINUATION,
    MSG_SHARED_MESSAGE_TABLE, MSG_SYMBOL_TABLE,
};
use rust_hdf5::format::object_header::{OHDR_SIGNATURE, ObjectHeader, ObjectHeaderMessage};
use rust_hdf5::format::sohm::{SharedLocation, SharedMessagePointer, SohmMasterTable};
use rust_hdf5::format::{FormatContext, FormatResult};

use super::container::{Container, MAX_TABLE_BYTES, little_endian};
use crate::error::Result;
use crate::storage::join;

/// Far more than a real header has. Each costs memory, however short it is in the file.
const MAX_MESSAGES: usize = 1 << 17;

/// How the messages in a block of a header are framed.
#[derive(Clone, Copy)]
struct Framing {
    type_len: usize,
    /// The type, the length, the flags and whatever else comes before a message's body.
    prefix_len: usize,
}

#[derive(Clone)]
pub(super) struct Object {
    pub(super) container: Container,
    pub(super) address: u64,
    /// The way by which it was found in its file. Only messages use it.
    pub(super) path: String,
    messages: Arc<Vec<ObjectHeaderMessage>>,
}

impl Object {
    pub(super) fn root(container: Container) -> Result<Self> {
        let address = container.superblock.root;
        Self::read(container, address, String::new())
    }

    pub(super) fn read(container: Container, address: u64, path: String) -> Result<Self> {
        let messages = container
            .file
            .parsed(address, || read_header(&container, address))?;
        Ok(Self {
            container,
            address,
            path,
            messages,
        })
    }

    pub(super) fn is_group(&self) -> bool {
        self.has(MSG_SYMBOL_TABLE) || self.has(MSG_LINK_INFO)
    }

    pub(super) fn is_dataset(&self) -> bool {
        self.has(MSG_DATA_LAYOUT)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.address == other.address && self.container.file.key() == other.container.file.key()
    }

    pub(super) fn has(&self, kind: u16) -> bool {
        self.stored(kind).next().is_some()
    }

    /// The bodies of the messages of one kind, wherever they are stored.
    pub(super) fn bodies(&self, kind: u16) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.stored(kind).map(move |message| {
            if message.flags & MSG_FLAG_SHARED == 0 {
                Ok(message.data.clone())
            } else {
                self.shared_body(kind, &message.data)
            }
        })
    }

    /// The first message of a kind, as one of the crate's decoders reads it.
    pub(super) fn message<T>(
        &self,
        kind: u16,
        decode: impl FnOnce(&[u8], &FormatContext) -> FormatResult<(T, usize)>,
    ) -> Result<Option<T>> {
        let Some(body) = self.bodies(kind).next() else {
            return Ok(None);
        };
        let decoded = decode(&body?, self.container.widths());
        Ok(Some(self.container.check(decoded)?.0))
    }

    fn stored(&self, kind: u16) -> impl Iterator<Item = &ObjectHeaderMessage> {
        self.messages
            .iter()
            .filter(move |message| message.msg_type == kind)
    }

    /// A shared message lies in another object's header, or in a heap of the whole file.
    fn shared_body(&self, kind: u16, pointer: &[u8]) -> Result<Vec<u8>> {
        let (container, widths) = (&self.container, self.container.widths());
        let pointer = container.check(SharedMessagePointer::decode(pointer, widths))?;
        let lost = || container.damaged("a shared message is missing");
        let body_in = |address: u64, kind: u16| {
            let holder = Self::read(container.clone(), address, String::new())?;
            let message = holder.stored(kind).next();
            match message {
                Some(message) if message.flags & MSG_FLAG_SHARED == 0 => Ok(message.data.clone()),
                _ => Err(lost()),
            }
        };
        if pointer.location != SharedLocation::Sohm {
            return body_in(pointer.oh_addr, kind);
        }
        let settings = body_in(container.superblock.extension, MSG_SHARED_MESSAGE_TABLE)?;
        let settings = container.check(SharedMessageTableMessage::decode(&settings, widths))?;
        let table = container.decode_at(settings.table_address, |bytes| {
            SohmMasterTable::decode(bytes, widths, settings.nindexes)
        })?;
        let heap_address = table.heap_addr(kind).ok_or_else(lost)?;
        container.walk(|reader| {
            let heap = FractalHeapHeader::read(heap_address, widths, reader)?;
            let id = HeapId::parse(&pointer.heap_id, &heap, widths)?;
            read_object(&id, &heap, widths, reader)
        })
    }
}

impl fmt::Display for Object {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&join(&self.container.file.address(), &self.path))
    }
}

/// The messages of a header and of its continuation blocks, and the memory that they take.
fn read_header(container: &Container, address: u64) -> Result<(Vec<ObjectHeaderMessage>, usize)> {
    let is_version_2 = container.read(address, 4)? == OHDR_SIGNATURE[..];
    let (header, first_len) = container.decode_at(address, ObjectHeader::decode_any)?;
    let (type_len, prefix_len) = match (is_version_2, header.has_creation_order()) {
        (false, _) => (2, 8),
        (true, false) => (1, 4),
        (true, true) => (1, 6),
    };
    let framing = Framing {
        type_len,
        prefix_len,
    };
    let mut messages = header.messages;
    let mut visited = HashSet::from([address]);
    let mut total_len = first_len as u64;
    let mut next = 0;
    while let Some(message) = messages.get(next) {
        next += 1;
        if message.msg_type != MSG_OBJ_HEADER_CONTINUATION {
            continue;
        }
        let decoded = ContinuationMessage::decode(&message.data, container.widths());
        let (block, _) = container.check(decoded)?;
        total_len = total_len.saturating_add(block.length);
        if !visited.insert(block.offset) || total_len > MAX_TABLE_BYTES {
            return Err(container.damaged("an object header has no end"));
        }
        if is_version_2 {
            let checked = container.checked_block(block.offset, block.length.saturating_sub(4))?;
            let after_signature = checked.0.get(4..).unwrap_or_default();
            split_messages(container, after_signature, framing, &mut messages)?;
        } else {
            let bytes = container.read(block.offset, block.length)?;
            split_messages(container, &bytes, framing, &mut messages)?;
        }
    }
    let bytes = total_len as usize + messages.capacity() * size_of::<ObjectHeaderMessage>();
    Ok((messages, bytes))
}

/// The crate does this for a header's first block only.
fn split_messages(
    container: &Container,
    mut block: &[u8],
    framing: Framing,
    messages: &mut Vec<ObjectHeaderMessage>,
) -> Result<()> {
    while let Some((prefix, rest)) = block.split_at_checked(framing.prefix_len) {
        let (kind, fields) = prefix.split_at(framing.type_len);
        let Some((body, rest)) = rest.split_at_checked(little_endian(&fields[..2]) as usize) else {
            return Err(container.damaged("a message is longer than its object header"));
        };
        if messages.len() >= MAX_MESSAGES {
            return Err(container.damaged("an object header has too many messages"));
        }
        let msg_type = little_endian(kind) as u16;
        if msg_type != MSG_NULL {
            messages.push(ObjectHeaderMessage {
                msg_type,
                flags: fields[2],
                creation_index: 0,
                data: body.to_vec(),
            });
        }
        block = rest;
    }
    Ok(())
}
