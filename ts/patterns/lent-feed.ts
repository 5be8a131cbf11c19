// A large frame with lent parts, which are read only when the connection is ready to send them.
import type { Body } from '../channels/body'
import { regionOf } from '../memory/region'

/** So much is copied at a time. It is still in the processor's cache when it is sent, and holds up a small frame only briefly. */
const COPIED_BYTES = 256 << 10

export class LentFeed {
  readonly #body: Body
  #index = 0
  #offset = 0

  constructor(body: Body) {
    this.#body = body
  }

  /** The next pieces, or undefined if a view has been detached or resized. A Region's part goes whole, as it is not copied. */
  take(): Uint8Array[] | undefined {
    const { parts, isIntact } = this.#body
    if (!isIntact) return undefined
    const pieces = []
    for (let left = COPIED_BYTES; left > 0 && this.#index < parts.length; ) {
      const part = parts[this.#index]
      const piece = regionOf(part) ? part.subarray(this.#offset) : part.subarray(this.#offset, this.#offset + left)
      pieces.push(piece)
      left -= piece.length
      this.#offset += piece.length
      if (this.#offset < part.length) continue
      this.#index++
      this.#offset = 0
    }
    return pieces
  }
}
