// Counts the bytes of one connection's requests, at either end, and says whether a method may have one more.

/** The bound is this, or so many requests of the largest size, whichever is more. */
const LEAST_BOUND = 256 << 20
const LARGEST_REQUESTS = 4
/** A method whose calls hold less than this may always have one more, so that no method shuts out another. */
const METHOD_SHARE = 1 << 20

export class RequestTally {
  readonly bound: number
  #bytes = 0
  readonly #bytesByMethod: number[]

  /** `maxBytes` is the largest value that the server accepts. */
  constructor(methods: number, maxBytes: number) {
    this.bound = Math.max(LEAST_BOUND, LARGEST_REQUESTS * maxBytes)
    this.#bytesByMethod = new Array(methods).fill(0)
  }

  hasRoomFor(methodId: number): boolean {
    return this.#bytes < this.bound || this.#bytesByMethod[methodId] < METHOD_SHARE
  }

  add(methodId: number, change: number): void {
    this.#bytes += change
    this.#bytesByMethod[methodId] += change
  }
}
