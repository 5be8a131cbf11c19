// What calls and topics share on the wire. `docs/patterns-protocol.md` specifies it.
import { Size } from '../binding'
import { OUTGOING } from '../common/buffers'
import { WeftError } from '../common/errors'

/** The kind of each end's first frame. Each pattern numbers its own kinds from 1. */
export const OPEN = 0
/** The channel of frames that concern the whole connection. */
export const CONNECTION = 0
/** A frame of this size is staged, and sent in pages of its own. */
export const LARGE_FRAME_BYTES = Size.LargeMessage
export const MAX_CONTROL_BYTES = 16 << 20
/** No end accepts a larger value or message. */
export const MAX_PAYLOAD_BYTES = 2 ** 31

export function tagOf(kind: number, argument: number, channel: number): number {
  return kind + 16 * argument + 2 ** 20 * channel
}

export function kindOf(tag: number): number {
  return tag & 15
}

export function argumentOf(tag: number): number {
  return (tag >>> 4) & 0xffff
}

export function channelOf(tag: number): number {
  return tag < 2 ** 32 ? tag >>> 20 : Math.floor(tag / 2 ** 20)
}

export function padded(length: number): number {
  return length + (-length & 7)
}

/** Throws what drops the connection. */
export function expect(holds: unknown, otherwise: string): asserts holds {
  if (!holds) throw new WeftError(otherwise, { code: 'ERR_PROTOCOL' })
}

export function u32(value: number): Buffer {
  const bytes = OUTGOING.allocate(4)
  bytes.writeUInt32LE(value)
  return bytes
}

export function u64(value: number): Buffer {
  const bytes = OUTGOING.allocate(8)
  bytes.writeBigUInt64LE(BigInt(value))
  return bytes
}

export function readU32(body: Buffer, offset = 0): number {
  expect(body.length >= offset + 4, 'a frame is cut short')
  return (body[offset] | (body[offset + 1] << 8) | (body[offset + 2] << 16) | (body[offset + 3] << 24)) >>> 0
}

/** Buffer's own methods check their arguments, which shows in the cost of a small call. */
export function writeU32(bytes: Uint8Array, offset: number, value: number): void {
  for (let index = 0; index < 4; index++) bytes[offset + index] = value >>> (8 * index)
}

export function readU64(body: Buffer, offset = 0): number {
  return readU32(body, offset) + 2 ** 32 * readU32(body, offset + 4)
}
