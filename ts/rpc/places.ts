// How many calls one connection may have under way. Both ends count them, so that further calls wait at the caller.

/** The largest `maxConcurrentCalls`. */
export const MAX_CONCURRENT_CALLS = 2 ** 16
/** What stands for the default limits, on the wire too. */
export const DEFAULT_LIMITS = 0
const MOST_CALLS_OF_METHOD = 1024
const MOST_STREAMS_OF_METHOD = 2 ** 16
export const MOST_CHANNELS = 2 ** 20

/** A lane is one method's plain calls, or its calls that stream either way. By default each lane has its own limit. */
export function laneOf(methodId: number, isStream: boolean): number {
  return 2 * methodId + Number(isStream)
}

export function methodOf(lane: number): number {
  return lane >> 1
}

export class Places {
  size = 0
  /** Also the highest channel. */
  readonly capacity: number
  readonly #hasLanes: boolean
  readonly #sizeByLane: number[] = []

  constructor(maxConcurrentCalls: number) {
    this.#hasLanes = maxConcurrentCalls === DEFAULT_LIMITS
    this.capacity = this.#hasLanes ? MOST_CHANNELS : maxConcurrentCalls
  }

  get isFull(): boolean {
    return this.size >= this.capacity
  }

  hasRoomIn(lane: number): boolean {
    const most = lane % 2 === 0 ? MOST_CALLS_OF_METHOD : MOST_STREAMS_OF_METHOD
    return !this.isFull && (!this.#hasLanes || (this.#sizeByLane[lane] ?? 0) < most)
  }

  take(lane: number): void {
    this.size++
    this.#sizeByLane[lane] = (this.#sizeByLane[lane] ?? 0) + 1
  }

  free(lane: number): void {
    this.size--
    this.#sizeByLane[lane]--
  }
}
