//! The members of groups, and following their links.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use rust_hdf5::format::btree_v1::BTreeV1Node;
use rust_hdf5::format::dense_link::read_dense_links;
use rust_hdf5::format::local_heap::{LocalHeapHeader, local_heap_get_bytes};
use rust_hdf5::format::messages::link::{LinkMessage, LinkTarget};
use rust_hdf5::format::messages::link_info::LinkInfoMessage;
use rust_hdf5::format::messages::{MSG_LINK, MSG_LINK_INFO, MSG_SYMBOL_TABLE};
use rust_hdf5::format::superblock::SymbolTableCache;
use rust_hdf5::format::symbol_table::SymbolTableNode;

use super::container::{Container, MAX_TABLE_BYTES};
use super::object::Object;
use crate::error::{Error, Result, error, fail};
use crate::storage::join;

/// The soft and external links that one path may pass, as in the HDF5 library.
const MAX_LINKS: u32 = 16;

/// The memory that a member takes beyond its names.
const MEMBER_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Members {
    pub(super) links: BTreeMap<String, LinkTarget>,
    /// Why some member is not among the links.
    pub(super) unreadable: Option<Error>,
    bytes: usize,
}

impl Members {
    /// None for an object that is no group.
    pub(super) fn of(group: &Object) -> Result<Arc<Self>> {
        group.container.file.parsed(group.address, || {
            let mut members = Self::default();
            match group.bodies(MSG_SYMBOL_TABLE).next() {
                Some(table) => members.read_symbol_table(&group.container, &table?)?,
                None => members.read_links(group)?,
            }
            let bytes = members.bytes;
            Ok((members, bytes))
        })
    }

    /// The numbers in names such as `TimePoint 12`, ascending.
    pub(super) fn numbers_after(&self, prefix: &str) -> Vec<u64> {
        let mut numbers = Vec::new();
        for name in self.links.keys() {
            if let Some(Ok(number)) = name.strip_prefix(prefix).map(str::parse::<u32>) {
                numbers.push(number.into());
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    fn add(&mut self, container: &Container, name: String, target: LinkTarget) -> Result<()> {
        let target_len = match &target {
            LinkTarget::Hard { .. } => 0,
            LinkTarget::Soft { target } => target.len(),
            LinkTarget::External { file, path } => file.len() + path.len(),
            LinkTarget::UserDefined { udata, .. } => udata.len(),
        };
        self.bytes += MEMBER_BYTES + name.len() + target_len;
        if self.bytes as u64 > 2 * MAX_TABLE_BYTES {
            fail!(
                Unsupported,
                "{}: a group in it has too many members to list",
                container.file.address()
            );
        }
        self.links.insert(name, target);
        Ok(())
    }

    /// Newer groups keep a few links in their header, and many in a heap.
    fn read_links(&mut self, group: &Object) -> Result<()> {
        let (container, widths) = (&group.container, group.container.widths());
        let mut links = Vec::new();
        for body in group.bodies(MSG_LINK) {
            links.push(LinkMessage::decode(&body?, widths).map(|(link, _)| link));
        }
        if let Some(info) = group.message(MSG_LINK_INFO, LinkInfoMessage::decode)?
            && info.is_dense()
        {
            let dense = container.walk(|reader| read_dense_links(&info, widths, reader))?;
            if let Some(cause) = dense.index.first_unread() {
                return Err(container.damaged(cause));
            }
            links.extend(dense.records.into_iter().map(|(_, link)| link));
        }
        for link in links {
            match container.check(link) {
                Ok(link) => self.add(container, link.name, link.target)?,
                Err(error) => self.unreadable = Some(error),
            }
        }
        Ok(())
    }

    /// Older groups have a B-tree of symbols, whose names lie in a local heap.
    fn read_symbol_table(&mut self, container: &Container, message: &[u8]) -> Result<()> {
        let (address_len, length_len) = (container.address_len(), container.length_len());
        let tree_address = container.address_in(message)?;
        let heap_address = container.address_in(&message[address_len..])?;
        let heap = container.decode_at(heap_address, |bytes| {
            LocalHeapHeader::decode(bytes, address_len, length_len)
        })?;
        let names = container.read(heap.data_addr, heap.data_size)?;
        let name_at = |offset: u64| -> Result<String> {
            let name = container.check(local_heap_get_bytes(&names, offset))?;
            Ok(String::from_utf8_lossy(name).into_owned())
        };

        let mut visited = HashSet::new();
        let mut visit = |address: u64| {
            if !visited.insert(address) {
                return Err(container.damaged("a group's tree has a cycle"));
            }
            Ok(address)
        };
        let mut waiting = vec![visit(tree_address)?];
        while let Some(address) = waiting.pop() {
            let node = container.decode_at(address, |bytes| {
                BTreeV1Node::decode(bytes, address_len, length_len, u16::MAX)
            })?;
            for child in node.children {
                if node.level > 0 {
                    waiting.push(visit(child)?);
                    continue;
                }
                let symbols = container.decode_at(visit(child)?, |bytes| {
                    SymbolTableNode::decode(bytes, address_len, length_len, u16::MAX)
                })?;
                for symbol in symbols.entries {
                    let target = match symbol.cache {
                        SymbolTableCache::SoftLink { value_offset } => LinkTarget::Soft {
                            target: name_at(value_offset.into())?,
                        },
                        _ => LinkTarget::Hard {
                            address: symbol.obj_header_addr,
                        },
                    };
                    self.add(container, name_at(symbol.name_offset)?, target)?;
                }
            }
        }
        Ok(())
    }
}

/// The object at `path` from `group`. `None` only if a group on the way certainly has no such
/// member: a link that leads nowhere is an error.
pub(super) fn find(group: &Object, path: &str) -> Result<Option<Object>> {
    find_counting(group, path, &mut 0)
}

/// Like [`find`], for an object that has to be there.
pub(super) fn require(group: &Object, path: &str) -> Result<Object> {
    find(group, path)?.ok_or_else(|| missing(group, path))
}

fn missing(group: &Object, path: &str) -> Error {
    error!(
        Corrupt,
        "{group}: '{path}' should be in it, but is missing; restore the file"
    )
}

fn find_counting(group: &Object, path: &str, links_passed: &mut u32) -> Result<Option<Object>> {
    let mut object = if path.starts_with('/') {
        Object::root(group.container.clone())?
    } else {
        group.clone()
    };
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        let members = Members::of(&object)?;
        object = match (members.links.get(name), &members.unreadable) {
            (Some(target), _) => follow(&object, name, target, links_passed)?,
            (None, Some(error)) => return Err(error.clone()),
            (None, None) => return Ok(None),
        };
    }
    Ok(Some(object))
}

fn follow(
    group: &Object,
    name: &str,
    target: &LinkTarget,
    links_passed: &mut u32,
) -> Result<Object> {
    let (start, path) = match target {
        LinkTarget::Hard { address } => {
            return Object::read(group.container.clone(), *address, join(&group.path, name));
        }
        LinkTarget::Soft { target } => (group.clone(), target),
        LinkTarget::External { file, path } => {
            let container = Container::linked(&group.container.file, file)?;
            (Object::root(container)?, path)
        }
        LinkTarget::UserDefined { link_type, .. } => fail!(
            Unsupported,
            "{group}: '{name}' is a link of type {link_type}, which only its own program follows"
        ),
    };
    *links_passed += 1;
    if *links_passed > MAX_LINKS {
        fail!(
            Corrupt,
            "{group}: the link '{name}' leads in a circle, or through more than {MAX_LINKS} \
             links; correct it"
        );
    }
    find_counting(&start, path, links_passed)?.ok_or_else(|| missing(&start, path))
}
