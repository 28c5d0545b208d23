"""An SMB client that sends one request for each step, and the ways in which Windows and macOS programs save."""

import uuid
from functools import partial

from smbprotocol import file_info, ioctl
from smbprotocol.connection import Connection, Dialects
from smbprotocol.exceptions import NoMoreFiles
from smbprotocol.open import CreateDisposition, CreateOptions, Open, SMB2SetInfoRequest
from smbprotocol.open import FilePipePrinterAccessMask as Right
from smbprotocol.session import Session
from smbprotocol.tree import TreeConnect

from support.samba import PASSWORD, PORT

READ, WRITE = Right.GENERIC_READ, Right.GENERIC_READ | Right.GENERIC_WRITE
OPEN, CREATE = CreateDisposition.FILE_OPEN, CreateDisposition.FILE_CREATE
OPEN_OR_CREATE, OVERWRITE = CreateDisposition.FILE_OPEN_IF, CreateDisposition.FILE_OVERWRITE_IF
IMPERSONATION, NORMAL, ARCHIVE, SHARE_ALL = 2, 0x80, 0x20, 7


class Allocation(file_info.FileEndOfFileInformation):
    """Sets aside room. Its one field is laid out as a length is."""

    INFO_CLASS = file_info.FileInformationClass.FILE_ALLOCATION_INFORMATION


class Vanished(Exception):
    """The client has sent its last request."""


class Client:
    def __init__(self, server, user="owner"):
        self.connection = Connection(uuid.uuid4(), server.address, PORT, require_signing=False)
        self.connection.connect(Dialects.SMB_3_0_2, timeout=120)
        self.session = Session(self.connection, user, PASSWORD, require_encryption=False, auth_protocol="ntlm")
        self.session.connect()
        self.share = TreeConnect(self.session, rf"\\{server.address}\volumes")
        self.share.connect(require_secure_negotiate=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Drops the connection, with no goodbye."""
        self.connection.disconnect(close=False)

    def vanish_after(self, requests):
        send, allowed = self.connection.send, iter(range(requests))

        def send_or_vanish(*arguments, **options):
            if next(allowed, None) is None:
                raise Vanished
            return send(*arguments, **options)

        self.connection.send = send_or_vanish

    def ask(self, message):
        return self.connection.receive(
            self.connection.send(message, self.session.session_id, self.share.tree_connect_id)
        )

    def open(self, path, rights=READ, disposition=OPEN, options=0):
        file = Open(self.share, path.replace("/", "\\"))
        file.create(IMPERSONATION, rights, NORMAL, SHARE_ALL, disposition, options)
        return file

    def set(self, file, kind, **fields):
        information, message = kind(), SMB2SetInfoRequest()
        for name, value in fields.items():
            information[name] = value
        message["info_type"], message["file_info_class"] = kind.INFO_TYPE, kind.INFO_CLASS
        message["file_id"], message["buffer"] = file.file_id, information
        self.ask(message)

    def set_length(self, file, length):
        self.set(file, file_info.FileEndOfFileInformation, end_of_file=length)

    def control(self, file, code, data=b""):
        message, reply = ioctl.SMB2IOCTLRequest(), ioctl.SMB2IOCTLResponse()
        message["ctl_code"], message["file_id"], message["buffer"] = code, file.file_id, data
        message["flags"], message["max_output_response"] = ioctl.IOCTLFlags.SMB2_0_IOCTL_IS_FSCTL, 32
        reply.unpack(self.ask(message)["data"].get_value())
        return reply["buffer"].get_value()

    def put(self, path, data, disposition=OVERWRITE):
        file = self.open(path, WRITE, disposition)
        write(file, data)
        file.close()

    def get(self, path):
        file = self.open(path)
        starts = range(0, file.end_of_file, 1 << 16)
        data = b"".join(file.read(start, min(1 << 16, file.end_of_file - start)) for start in starts)
        file.close()
        return data

    def rename(self, path, new_path, replace=False):
        file = self.open(path, Right.DELETE)
        name = new_path.replace("/", "\\")
        self.set(file, file_info.FileRenameInformation, replace_if_exists=replace, file_name=name)
        file.close()

    def delete(self, path):
        self.open(path, Right.DELETE, options=CreateOptions.FILE_DELETE_ON_CLOSE).close()

    def list(self, path=""):
        folder, names = self.open(path, options=CreateOptions.FILE_DIRECTORY_FILE), set()
        try:
            while True:
                entries = folder.query_directory("*", file_info.FileInformationClass.FILE_DIRECTORY_INFORMATION)
                names |= {entry["file_name"].get_value().decode("utf-16-le") for entry in entries}
        except NoMoreFiles:
            folder.close()
        return names - {".", ".."}


def write(file, data, backwards=False):
    """In two requests, so that a client can vanish between them."""
    half = len(data) // 2
    pieces = [(data[:half], 0), (data[half:], half)]
    for piece, offset in reversed(pieces) if backwards else pieces:
        file.write(piece, offset)


def by_steps(client, path, data, steps):
    """A save that is spelled as its steps."""
    file = None
    for step in steps.split():
        match step:
            case "overwrite" | "open" | "supersede":
                how = {"overwrite": OVERWRITE, "open": OPEN_OR_CREATE, "supersede": CreateDisposition.FILE_SUPERSEDE}
                file = client.open(path, WRITE, how[step])
            case "write" | "write-backwards":
                write(file, data, backwards=step != "write")
            case "length" | "empty":
                client.set_length(file, len(data) if step == "length" else 0)
            case "allocate":
                client.set(file, Allocation, end_of_file=len(data))
            case "times":
                client.set(file, file_info.FileBasicInformation, last_write_time=133 * 10**15, file_attributes=ARCHIVE)
            case "flush":
                file.flush()
            case "close":
                file.close()
            case "delete":
                client.delete(path)
            case "zone":
                client.put(f"{path}:Zone.Identifier", b"[ZoneTransfer]\r\nZoneId=3\r\n")
            case _:
                raise ValueError(step)


def rename_over(client, path, data):
    client.put(f"{path}.tmp", data, CREATE)
    client.rename(f"{path}.tmp", path, replace=True)


def delete_and_rename(client, path, data):
    client.put(f"{path}.tmp", data, CREATE)
    client.delete(path)
    client.rename(f"{path}.tmp", path)


def windows_replace_file(client, path, data):
    client.put(f"{path}.tmp", data, CREATE)
    client.rename(path, f"{path}~RF4c2.TMP")
    client.rename(f"{path}.tmp", path)
    client.delete(f"{path}~RF4c2.TMP")


def macos_safe_save(client, path, data):
    folder = f"{path}.sb-5e1f07aa-QxTz"
    client.open(folder, READ, CREATE, CreateOptions.FILE_DIRECTORY_FILE).close()
    client.put(f"{folder}/document", data, CREATE)
    client.rename(f"{folder}/document", path, replace=True)
    client.delete(folder)


def copy_on_the_server(client, path, data):
    client.put(f"{path}.from", data, CREATE)
    source, target = client.open(f"{path}.from"), client.open(path, WRITE, OVERWRITE)
    client.set_length(target, len(data))
    piece, copy = ioctl.SMB2SrvCopyChunk(), ioctl.SMB2SrvCopyChunkCopy()
    piece["length"] = len(data)
    copy["source_key"] = client.control(source, ioctl.CtlCode.FSCTL_SRV_REQUEST_RESUME_KEY)[:24]
    copy["chunks"] = [piece]
    client.control(target, ioctl.CtlCode.FSCTL_SRV_COPYCHUNK, copy.pack())
    target.close()
    source.close()
    client.delete(f"{path}.from")


# These never empty the file, so what they have written stays if they are interrupted.
IN_PLACE = ["open write length close", "open length write close"]
SPELLED = [
    "overwrite write close",
    "overwrite write flush close",
    "supersede write close",
    "overwrite length write close",
    "overwrite allocate write close",
    "overwrite length write-backwards times close",
    "overwrite length write-backwards times close zone",
    "overwrite write-backwards close",
    "open empty write close",
    "overwrite close open write close",
    "overwrite length close open write close",
    "delete open write close",
    *IN_PLACE,
]
SAVES = {steps: partial(by_steps, steps=steps) for steps in SPELLED} | {
    save.__name__: save
    for save in [rename_over, delete_and_rename, windows_replace_file, macos_safe_save, copy_on_the_server]
}
