//! One suite for every storage. The S3 server and the faulty proxy are those of `tests/support`.

use std::io::SeekFrom;

use super::testing::Server;
use super::*;

const WHOLE: Part = Part::Whole { at_most: u64::MAX };
const ODD_KEY: &str = "read/Zelle ä+%20 #1?&=~*[x].bin";
const LEN: u64 = 300_000;

fn pattern(len: u64) -> Vec<u8> {
    (0..len).map(|at| (at * at / 7) as u8).collect()
}

fn plant(storage: &dyn Storage) {
    storage.put("read/large", &pattern(LEN)).unwrap();
    storage.put("read/empty", b"").unwrap();
    storage.put("read/deep/er", b"nested").unwrap();
    storage.put(ODD_KEY, b"odd").unwrap();
}

fn reads(storage: &dyn Storage, root: &str) {
    let key = |key| join(root, key);
    let (large, stat) = (
        pattern(LEN),
        storage.stat(&key("read/large")).unwrap().unwrap(),
    );
    assert_eq!(stat.len, LEN);
    assert!(stat.modified > SystemTime::UNIX_EPOCH);
    for (part, expected) in [
        (Part::Whole { at_most: LEN }, 0..LEN),
        (Part::Range(0..1), 0..1),
        (Part::Range(70_000..200_001), 70_000..200_001),
        (Part::Range(LEN - 5..LEN + 5), LEN - 5..LEN),
        (Part::Range(LEN..LEN + 5), 0..0),
        (Part::Range(9..9), 0..0),
        (Part::Tail(0), 0..0),
        (Part::Tail(1000), LEN - 1000..LEN),
        (Part::Tail(LEN + 1), 0..LEN),
    ] {
        let fetched = storage
            .get(&key("read/large"), part.clone())
            .unwrap()
            .unwrap();
        assert!(
            fetched.bytes == large[expected.start as usize..expected.end as usize],
            "{part:?}"
        );
        assert_eq!(
            (fetched.stat.len, &fetched.stat.version),
            (LEN, &stat.version),
            "{part:?}"
        );
        assert!(
            storage
                .get(&key("read/empty"), part.clone())
                .unwrap()
                .unwrap()
                .bytes
                .is_empty(),
            "{part:?}"
        );
        assert!(storage.get(&key("read/absent"), part).unwrap().is_none());
    }
    let refused = storage
        .get(&key("read/large"), Part::Whole { at_most: LEN - 1 })
        .unwrap_err();
    assert_eq!(refused.kind(), Kind::Corrupt);
    assert!(refused.to_string().contains("read/large"));
    assert_eq!(
        storage.get(&key(ODD_KEY), WHOLE).unwrap().unwrap().bytes,
        "odd"
    );
    for absent in ["read/absent", "read/deep", "read/large/below"] {
        assert!(storage.stat(&key(absent)).unwrap().is_none(), "{absent}");
    }
    assert!(storage.is_directory(&key("read/deep")).unwrap());
    assert_eq!(
        storage
            .get(&key("read/../read/large"), WHOLE)
            .unwrap_err()
            .kind(),
        Kind::Denied
    );
}

fn lists(storage: &dyn Storage) {
    let listed: Vec<_> = storage
        .list("read")
        .unwrap()
        .into_iter()
        .map(|entry| (entry.name, entry.is_directory))
        .collect();
    let expected = [
        (&ODD_KEY[5..], false),
        ("deep", true),
        ("empty", false),
        ("large", false),
    ];
    assert_eq!(
        listed,
        expected.map(|(name, is_directory)| (name.to_owned(), is_directory))
    );
    assert!(storage.list("").unwrap().contains(&Entry {
        name: "read".into(),
        is_directory: true
    }));
    assert!(storage.is_directory("").unwrap());
    for other in ["rea", "read/large"] {
        assert!(
            storage.list(other).unwrap().is_empty() && !storage.is_directory(other).unwrap(),
            "{other}"
        );
    }
}

fn replaces(storage: &dyn Storage, key: &str) {
    let content = || storage.get(key, WHOLE).unwrap().unwrap().bytes;
    let first = storage.put_if(key, None, b"one").unwrap();
    assert_eq!(storage.version(key).unwrap().as_ref(), Some(&first));
    assert_eq!(
        storage.put_if(key, None, b"rival").unwrap_err().kind(),
        Kind::Conflict
    );
    let second = storage.put_if(key, Some(&first), b"two").unwrap();
    assert_eq!(
        storage
            .put_if(key, Some(&first), b"late")
            .unwrap_err()
            .kind(),
        Kind::Conflict
    );
    let write = &mut |out: &mut dyn ObjectWriter| {
        out.write_all(b"half")
            .at(key)
            .and(Err(error!(Corrupt, "given up")))
    };
    assert!(
        storage
            .replace(
                key,
                Replacement {
                    expected: Some(&second),
                    write,
                    staged: &mut |_| {},
                    shared_sync: None
                }
            )
            .is_err()
    );
    assert_eq!(content(), "two");

    // Larger than what is staged in memory, with a hole, and written out of order as shards are.
    const HOLE: usize = 9 << 20;
    let write = &mut |out: &mut dyn ObjectWriter| {
        out.seek(SeekFrom::Start(HOLE as u64))
            .and(out.write_all(b"end"))
            .at(key)?;
        out.rewind().and(out.write_all(b"start")).at(key)
    };
    let mut receipts = Vec::new();
    let staged = &mut |receipt| {
        assert!(!storage.holds(key, &receipt).unwrap());
        receipts.push(receipt);
    };
    storage
        .replace(
            key,
            Replacement {
                expected: Some(&second),
                write,
                staged,
                shared_sync: None,
            },
        )
        .unwrap();
    let mut expected = [b"start", &vec![0; HOLE - 5][..], b"end"].concat();
    assert!(content() == expected && storage.holds(key, &receipts[0]).unwrap());
    expected[HOLE] ^= 1;
    storage.put(key, &expected).unwrap();
    assert!(!storage.holds(key, &receipts[0]).unwrap());

    storage.delete(key).unwrap();
    storage.delete(key).unwrap();
    assert!(storage.stat(key).unwrap().is_none() && !storage.holds(key, &receipts[0]).unwrap());
    assert_eq!(
        storage
            .put_if(key, Some(&second), b"late")
            .unwrap_err()
            .kind(),
        Kind::Conflict
    );
    assert!(
        storage
            .list(key.split_once('/').unwrap().0)
            .unwrap()
            .is_empty()
    );
}

fn racing_writers_lose_nothing(storage: &dyn Storage) {
    let append = |byte: u8| {
        let old = storage.get("race/log", WHOLE)?;
        let grown = [old.as_ref().map_or(&[][..], |old| &old.bytes), &[byte]].concat();
        storage.put_if(
            "race/log",
            old.as_ref().map(|old| &old.stat.version),
            &grown,
        )
    };
    std::thread::scope(|scope| {
        for writer in 0..6 {
            scope.spawn(move || {
                for turn in 0..5 {
                    retry_conflicts(|| append(writer * 5 + turn)).unwrap();
                }
            });
        }
    });
    let mut log = storage
        .get("race/log", WHOLE)
        .unwrap()
        .unwrap()
        .bytes
        .to_vec();
    log.sort_unstable();
    assert_eq!(log, (0..30).collect::<Vec<_>>());
}

fn conforms(storage: &dyn Storage) {
    plant(storage);
    reads(storage, "");
    lists(storage);
    replaces(storage, "write/ä b+c");
    racing_writers_lose_nothing(storage);
}

impl Server {
    fn with_faults(&self, faults: &[&str]) -> Self {
        Self::start("proxy.py", &[&[&self.port, "--faults"], faults].concat())
    }

    fn open(&self, scheme: &str, rest: &str) -> (Arc<dyn Storage>, String) {
        remote::open(scheme, rest, &Settings::new(self.variables())).unwrap()
    }
}

fn with_s3(test: impl FnOnce(&Server)) {
    test(&Server::start("s3_server.py", &[]));
}

#[test]
fn local_files() {
    let directory = tempfile::tempdir().unwrap();
    let storage: &dyn Storage = &LocalStorage::new(directory.path());
    conforms(storage);

    let old = storage.put_if("deleted", None, b"old").unwrap();
    let new = storage.put_if("deleted", Some(&old), b"new").unwrap();
    let refusal = |version| storage.delete_if("deleted", version).unwrap_err().kind();
    assert_eq!(refusal(&old), Kind::Conflict);
    assert!(storage.delete_if("deleted", &new).unwrap());
    assert_eq!(refusal(&new), Kind::Conflict);
}

#[test]
fn s3() {
    with_s3(|server| {
        let (storage, _) = server.open("s3", "private");
        conforms(&*storage);
        assert_eq!(server.open("S3", "private//a b/./c/").1, "a b/c");
        let missing = server
            .open("s3", "no-such-bucket")
            .0
            .get("read/large", WHOLE)
            .unwrap_err();
        assert!(missing.to_string().contains("NoSuchBucket"), "{missing}");
        for fault in ["503-first", "429-first", "drop-first", "cut-first"] {
            let proxy = server.with_faults(&[fault]);
            let (storage, _) = proxy.open("s3", "private");
            reads(&*storage, "");
            lists(&*storage);
            replaces(&*storage, &format!("{fault}/object"));
        }
    });
}

#[test]
fn s3_listing_of_several_pages() {
    with_s3(|server| {
        let (storage, _) = server.open("s3", "private");
        let (storage, names) = (
            &*storage,
            (0..1024)
                .map(|number| format!("{number:04}"))
                .collect::<Vec<_>>(),
        );
        std::thread::scope(|scope| {
            for share in names.chunks(16) {
                scope.spawn(move || {
                    for name in share {
                        storage.put_if(&join("many", name), None, b"").unwrap();
                    }
                });
            }
        });
        assert!(
            storage
                .list("many")
                .unwrap()
                .into_iter()
                .map(|entry| entry.name)
                .eq(names)
        );
    });
}

#[test]
fn http() {
    with_s3(|server| {
        plant(&*server.open("s3", "public").0);
        let quirks: [&[&str]; 7] = [
            &[],
            &["no-range"],
            &["gzip"],
            &["no-length"],
            &["no-length", "no-range"],
            &["no-head"],
            &["cut-first", "gzip"],
        ];
        for faults in quirks {
            let proxy = server.with_faults(faults);
            let (storage, _) = proxy.open("http", &format!("127.0.0.1:{}", proxy.port));
            let key = join("public", ODD_KEY);
            assert_eq!(
                proxy
                    .open("http", &storage.address(&key)["http://".len()..])
                    .1,
                key
            );
            reads(&*storage, "public");
            assert_eq!(
                storage.list("public").unwrap_err().kind(),
                Kind::Unsupported
            );
            assert!(
                storage.read_only_reason().is_some() && storage.put("public/new", b"").is_err()
            );
        }
    });
}
