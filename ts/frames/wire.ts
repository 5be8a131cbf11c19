// What calls and topics share on the wire. `docs/patterns-protocol.md` specifies it.
import { WeftError } from '../common/errors'

/** Each pattern numbers its own kinds from 4. */
export enum FrameKind {
  Open,
  Begin,
  Part,
  Abandon,
}

/** The channel of frames that concern the whole connection. */
export const CONNECTION = 0
export const MAX_MESSAGE_BYTES = 1 << 20
export const MAX_CONTROL_BYTES = 16 << 20
export const MAX_UNFINISHED_FRAMES = 32
/** No end accepts a larger value or message. */
export const MAX_PAYLOAD_BYTES = 2 ** 31

export const tagOf = (kind: number, argument: number, channel: number): number =>
  kind + 16 * argument + 2 ** 20 * channel
export const kindOf = (tag: number): number => tag & 15
export const argumentOf = (tag: number): number => (tag >>> 4) & 0xffff
export const channelOf = (tag: number): number => Math.floor(tag / 2 ** 20)

export const padded = (length: number): number => length + (-length & 7)

/** Throws what drops the connection. */
export function expect(holds: unknown, otherwise: string): asserts holds {
  if (!holds) throw new WeftError(otherwise, { code: 'ERR_PROTOCOL' })
}

export function u32(value: number): Buffer {
  const bytes = Buffer.allocUnsafe(4)
  bytes.writeUInt32LE(value)
  return bytes
}

export function u64(value: number): Buffer {
  const bytes = Buffer.allocUnsafe(8)
  bytes.writeBigUInt64LE(BigInt(value))
  return bytes
}

export function readU32(body: Buffer, offset = 0): number {
  expect(body.length >= offset + 4, 'a frame is cut short')
  return body.readUInt32LE(offset)
}

export function readU64(body: Buffer, offset = 0): number {
  return readU32(body, offset) + 2 ** 32 * readU32(body, offset + 4)
}
