//! Each row is a new save, what happens to it, and what the last of those events must lead to.

use super::*;

/// An event, and what the file holds at that moment.
fn parse_step(step: &str) -> (Event, Option<Contents>) {
    let (event, contents) = step.split_once(':').unwrap_or((step, ""));
    let closed = |by_opener, is_read_write, writers_are_done| Event::Closed {
        by_opener,
        is_read_write,
        writers_are_done,
    };
    let fsync = |by_writer| Event::Fsync {
        by_writer,
        writers_are_done: !by_writer,
    };
    let event = match event {
        "write" => Event::Changed { reshapes: false },
        "reshape" => Event::Changed { reshapes: true },
        "fail" => Event::WriteFailed(error!(TooLarge, "too long")),
        "kill" => Event::Interrupted(Interruption::Killed),
        "unlink" => Event::Interrupted(Interruption::Unlinked),
        "size_by_path" => Event::Interrupted(Interruption::SizeSetByPath),
        "unmount" => Event::Interrupted(Interruption::Unmounted),
        "open" => Event::Opened,
        "close" => closed(true, false, true),
        "close_rw" => closed(true, true, true),
        "close_mapped" => closed(true, true, false),
        "child_closes" => closed(false, false, false),
        "fsync" => fsync(true),
        "reader_fsyncs" => fsync(false),
        "sync" => Event::Sync {
            writers_are_done: false,
        },
        "lapse" => Event::Sync {
            writers_are_done: true,
        },
        "rename" => Event::Renamed {
            writers_are_done: true,
        },
        "release" => Event::Released,
        other => panic!("no event is called {other}"),
    };
    let flawed = |flaw| Some(Contents::Flawed(flaw, error!(Invalid, "flawed")));
    let contents = match contents {
        "" => None,
        "whole" => Some(Contents::Whole),
        "holes" => Some(Contents::Holes { is_blank: false }),
        "sized" => Some(Contents::Holes { is_blank: true }),
        "empty" => flawed(Flaw::Empty),
        "blank" => flawed(Flaw::Blank),
        "header" => flawed(Flaw::BareHeader),
        "few_pages" => flawed(Flaw::TooFewPages),
        "short" => flawed(Flaw::CutShort),
        "wrong" => flawed(Flaw::Wrong),
        "trouble" => flawed(Flaw::Trouble),
        other => panic!("no contents are called {other}"),
    };
    (event, contents)
}

fn describe(step: &Step) -> String {
    let mut words = vec![match step.action {
        Action::Journal(extent) => format!("{extent:?}"),
        action => format!("{action:?}"),
    }];
    if step.reply.is_err() {
        words.push("error".into());
    }
    if step.report.is_some() {
        let is_awaited = step.save.expects_more();
        words.push(if is_awaited { "await" } else { "report" }.into());
    }
    words.join(" ").to_lowercase()
}

fn check(start: &Save, is_shared: bool, rows: &[(&str, &str)]) {
    for (history, expected) in rows {
        let (mut save, mut outcome) = (start.clone(), String::new());
        for (event, contents) in history.split(' ').map(parse_step) {
            let parse = || contents.unwrap_or_else(|| panic!("{history}: parsed needlessly"));
            let step = save.next(&event, is_shared, parse);
            outcome = describe(&step);
            save = step.save;
        }
        assert_eq!(outcome, *expected, "{history}, shared: {is_shared}");
    }
}

const NEW: Save = Save::Writing(None);

#[test]
fn whole_and_flawed_files_follow_the_same_rules_on_every_mount() {
    let rows = [
        ("close:whole", "provisional"),
        ("close:whole close", "nothing"),
        ("close:whole release", "confirm"),
        ("close:whole sync", "confirm"),
        ("close:whole reader_fsyncs", "confirm"),
        ("close:whole open", "confirm"),
        ("close:whole unlink release", "confirm"),
        ("kill close:whole", "provisional"),
        ("fsync:whole", "final"),
        ("release:whole", "final"),
        ("close:whole write close:short", "withdraw error"),
        ("close:whole fail", "withdraw error"),
        ("fail write", "nothing error"),
        ("fail fsync", "nothing error"),
        ("fail sync", "nothing"),
        ("fail release", "nothing report"),
        ("child_closes:short", "withdraw"),
        ("child_closes:short close", "withdraw error"),
        ("child_closes:short release", "withdraw report"),
        ("close:short release open write close:whole", "provisional"),
        ("close:empty release", "withdraw"),
        ("close:header", "withdraw"),
        ("close:header release", "withdraw await"),
        ("close:blank release", "withdraw await"),
        ("close_rw:few_pages", "withdraw"),
        ("close_rw:few_pages release", "withdraw await"),
        ("kill close_rw:few_pages release", "withdraw report"),
        ("close:few_pages", "withdraw error"),
        ("close:few_pages release", "withdraw report"),
        ("fsync:short", "withdraw"),
        ("fsync:few_pages", "withdraw"),
        ("fsync:wrong", "withdraw error"),
        ("sync:wrong", "withdraw"),
        ("sync:trouble", "withdraw error"),
        ("child_closes:trouble", "withdraw error"),
        ("close:trouble close:whole", "provisional"),
        ("rename:whole", "provisional"),
        ("rename:empty", "withdraw error"),
        ("kill close:holes release:holes", "withdraw report"),
        ("kill close:sized release", "withdraw report"),
        ("unlink close:holes", "withdraw error"),
        ("unmount release:holes", "withdraw report"),
        ("size_by_path write close:holes", "withdraw error"),
        ("size_by_path write close:whole", "provisional"),
        ("size_by_path release:sized", "withdraw"),
        ("kill rename:holes", "withdraw error"),
    ];
    check(&NEW, false, &rows);
    check(&NEW, true, &rows);
}

#[test]
fn holes_become_zeros_only_when_the_writers_are_done() {
    let rows = [
        ("close:holes", "provisional"),
        ("close:sized", "provisional"),
        ("close:sized release open", "withdraw"),
        ("close:sized release open close:sized", "provisional"),
        ("close:sized release open close:sized release", "nothing"),
        ("close:sized release open close_mapped:sized", "withdraw"),
        ("close:sized release open sync:sized", "withdraw"),
        ("close:sized release open lapse:sized", "final"),
        ("close:sized release lapse", "confirm"),
        ("close:sized release open kill close:sized", "withdraw"),
        (
            "close:sized release open write kill release:holes",
            "withdraw report",
        ),
        (
            "close:sized release open write close:holes release",
            "confirm",
        ),
        ("release:sized", "provisional"),
        ("close:holes unlink release", "confirm"),
        ("close:holes unmount release", "confirm"),
        ("close:holes kill release:holes", "withdraw report"),
        ("close_mapped:holes", "withdraw"),
        ("close_mapped:holes release:holes", "final"),
        ("child_closes:holes", "withdraw"),
        ("sync:holes", "withdraw"),
        ("fsync:holes", "written"),
        ("close:holes fsync:holes", "written"),
        ("fsync:holes close:holes", "provisional"),
        ("fsync:holes kill release:holes", "withdraw report"),
        ("rename:holes", "provisional"),
    ];
    check(&NEW, false, &rows);
}

#[test]
fn a_shared_mount_never_stores_holes() {
    let rows = [
        ("close:holes", "withdraw error"),
        ("release:holes", "withdraw report"),
        ("fsync:holes", "withdraw"),
        ("fsync:holes write fsync:whole", "final"),
        ("close:sized", "withdraw"),
        ("close:sized release", "withdraw await"),
        ("close:sized release open write close:whole", "provisional"),
        ("rename:holes", "withdraw error"),
    ];
    check(&NEW, true, &rows);
}

#[test]
fn writes_in_place_are_final_until_they_reshape_the_file() {
    let rows = [
        ("write child_closes:whole", "final"),
        ("write kill close:whole", "final"),
        ("write fail", "nothing error"),
        ("write fail close:whole", "final"),
        ("write child_closes:wrong", "nothing error"),
        ("write release:trouble", "nothing error report"),
        ("reshape close:whole", "provisional"),
        ("reshape kill release:holes", "withdraw report"),
    ];
    check(&Save::InPlace, false, &rows);
}
