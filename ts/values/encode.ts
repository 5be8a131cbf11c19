import { Encoder } from '@msgpack/msgpack'
import { Body } from '../channels/body'
import { padded, writeU32 } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { type Loan, releaseLent, takeLoan } from './lend'
import { Snapshot } from './snapshot'
import { bytesOf, HEAD_BYTES, MAX_DEPTH, typeOfView } from './wire'

/** Copying a smaller array costs less than keeping track of it. */
const SMALL_BYTES = 2048
/** An encoder never shrinks its buffer. */
const LARGEST_KEPT_BUFFER = 1 << 20
const ZEROES = new Uint8Array(8)
const NO_BYTES = ZEROES.subarray(8)

/** It counts the items of the deepest container as a level. */
const newEncoder = () => new Encoder({ useBigInt64: true, maxDepth: MAX_DEPTH + 1 })
let encoder = newEncoder()

/**
 * The body's first part is its own, and starts with `headroom` bytes for the caller to fill. If it throws, what was
 * lent in the value has been released.
 */
export function encodeValue(value: unknown, name: string, headroom = 0): Body {
  const type = ArrayBuffer.isView(value) ? typeOfView(value) : 0
  if (type !== 0) return encodeView(value as ArrayBufferView, type, headroom)
  try {
    const { root, attachments } = new Snapshot(value, name)
    const packed = encoder.encodeSharedRef(root)
    if (packed.length > LARGEST_KEPT_BUFFER) encoder = newEncoder()
    const start = startWith(headroom, packed.length, 0, packed)
    return attachments.length === 0 ? new Body([start]) : attach(start, attachments)
  } catch (error) {
    releaseLent(value)
    throw error
  }
}

/** For a value that is known to hold no typed array. */
export function encodePlain(value: unknown, name: string): Uint8Array {
  return encodeValue(value, name).parts[0]
}

function encodeView(view: ArrayBufferView, type: number, headroom: number): Body {
  if (view.byteLength > SMALL_BYTES) return attach(startWith(headroom, 0, type, NO_BYTES), [view])
  const loan = takeLoan(view)
  const start = startWith(headroom, 0, type, loan?.bytes ?? (view instanceof Uint8Array ? view : bytesOf(view)))
  if (loan) queueMicrotask(loan.onRelease)
  return new Body([start])
}

function startWith(headroom: number, packedLength: number, type: number, content: Uint8Array): Buffer {
  const start = OUTGOING.allocate(headroom + HEAD_BYTES + content.length)
  writeU32(start, headroom, packedLength)
  writeU32(start, headroom + 4, type)
  // An empty view may be a detached one, which `set` refuses.
  if (content.length > 0) start.set(content, headroom + HEAD_BYTES)
  return start
}

function attach(start: Buffer, views: ArrayBufferView[]): Body {
  const parts: Uint8Array[] = []
  const borrowed: number[] = []
  const lent: Uint8Array[] = []
  const loans: Loan[] = []
  let small: Uint8Array[] = [start]
  let length = start.length
  const joinSmall = () => {
    if (small.length > 0) parts.push(small.length === 1 && small[0] === start ? start : OUTGOING.concat(small))
    small = []
  }
  for (const view of views) {
    const loan = takeLoan(view)
    const bytes = loan?.bytes ?? bytesOf(view)
    if (length % 8 !== 0) small.push(ZEROES.subarray(length % 8))
    length = padded(length) + bytes.length
    if (loan) loans.push(loan)
    if (bytes.length <= SMALL_BYTES) {
      small.push(bytes)
      continue
    }
    joinSmall()
    if (loan) lent.push(bytes)
    else borrowed.push(parts.length)
    parts.push(bytes)
  }
  joinSmall()
  return new Body(parts, borrowed, lent, () => {
    for (const { onRelease } of loans) queueMicrotask(onRelease)
  })
}
